"""Field names. A nested key is `("surface", "p")` in a TensorDict and `"surface/p"` everywhere else."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from tensordict import TensorDict

from datapipe.errors import DataError, choices
from datapipe.options import plain

Key = str | Sequence[str]


def name_of(key: Key, option: str = "") -> str:
    if isinstance(key, str):
        return key.strip("/")
    if isinstance(key, Sequence) and all(isinstance(part, str) for part in key):
        return "/".join(key)
    where = f" in {option}" if option else ""
    raise DataError(f"A field name{where} must be a string, not {key!r}. In YAML, put quotes around it.")


def names_of(keys: Key | Sequence[Key], option: str = "") -> tuple[str, ...]:
    """The names in an option that takes one field or several."""
    keys = plain(keys)
    many = isinstance(keys, Collection) and not isinstance(keys, str)
    return tuple(dict.fromkeys(name_of(key, option) for key in (keys if many else [keys])))


def path_of(name: str) -> tuple[str, ...]:
    """The key with which to index a TensorDict."""
    return tuple(name.split("/"))


def flatten(data: Any) -> dict[str, Any]:
    """The leaves of a TensorDict or of nested dicts, by name."""
    flat: dict[str, Any] = {}
    for name, value in _leaves(data, ""):
        if name in flat:
            raise DataError(f"Two fields are both named {name!r}. Rename one of them.")
        flat[name] = value
    return flat


def _leaves(data: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name_of(key)}/")
        else:
            yield prefix + name_of(key), value


def nest(flat: Mapping[str, Any], batch_size: Sequence[int] = (), device: Any = "cpu") -> TensorDict:
    """The inverse of `flatten`."""
    tree: dict[str, Any] = {}
    for name, value in flat.items():
        *groups, last = name.split("/")
        node = tree
        for group in groups:
            node = node.setdefault(group, {})
            if not isinstance(node, dict):
                break
        if not isinstance(node, dict) or last in node:
            raise DataError(f"{name!r} clashes with another field: one name can't be both an array and a group.")
        node[last] = value
    return TensorDict(tree, batch_size=batch_size, device=device)


def check_field(name: str, fields: Collection[str], role: str) -> None:
    """Raise an error that starts with `role`, such as "Normalize: input key", unless `name` is a field."""
    if name not in fields:
        raise DataError(f"{role} {name!r} is not a field. {choices(name, fields, 'Fields')}")


def get_field(data: TensorDict, name: str, role: str) -> Any:
    value = data.get(path_of(name), None)
    if value is None or isinstance(value, Mapping):
        check_field(name, flatten(data), role)
        return data.get(name)  # The key holds a literal slash.
    return value

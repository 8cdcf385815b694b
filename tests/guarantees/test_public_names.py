"""Released names, signatures, commands and config keys stay as they are. New ones may be added.

Run this file as a script to record additions. It never changes or removes what is recorded.
"""

import dataclasses
import functools
import importlib
import inspect
import json
import runpy
import sys
import types
from importlib import metadata, resources
from pathlib import Path

import hydra
import numpy as np
import pytest
import typer
from omegaconf import OmegaConf

import datapipe as dp
from datapipe import arrays, readers

FIXTURE = Path(__file__).parents[1] / "fixtures" / "public-names.json"
REQUIRED = "required"

WITH_ALL = ["", ".readers", ".arrays", ".transforms", ".backends", ".testing", ".nodes", ".lightning", ".tuning"]
SPECS = ["DataSpec", "LoaderSpec", "MaterializeSpec", "NormalizeSpec", "TrainingSpec"]
FORMATS = {
    "files": "FileReader",
    "hdf5": "HDF5Reader",
    "mat": "MatReader",
    "mds": "MDSReader",
    "netcdf": "NetCDFReader",
    "numpy": "NumpyReader",
    "pdebench": "PDEBenchReader",
    "shards": "TensorShardsReader",
    "tar": "TarReader",
    "torch": "TorchReader",
    "vtk": "VTKReader",
    "well": "WellReader",
    "zarr": "ZarrReader",
}
SUBSAMPLING_HOOKS = ["_supports_coordinated_subsampling", "_coordinated_subsampling_config"]
HOOKS = {
    dp.Reader: ["_load_sample", "_load_batch", "_get_field_names", "_get_sample_metadata", *SUBSAMPLING_HOOKS],
    dp.StreamReader: ["_iter_samples", "_iter_part", *SUBSAMPLING_HOOKS],
    arrays.ArrayReader: ["_open_source"],
}
MUST_DEFINE = {
    dp.Reader: {"__len__", "_load_sample"},
    dp.StreamReader: {"_iter_samples"},
    dp.Transform: {"__call__"},
    dp.Backend: {"run"},
    arrays.ArrayReader: {"_open_source"},
    arrays.Array: {"read"},
}
PROTOCOLS = {"__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"}
BASES = [*MUST_DEFINE, dp.Dataset, ValueError, RuntimeError]


class OneSample(dp.Reader):
    def __init__(self, path=None):
        super().__init__()

    def __len__(self):
        return 1

    def _load_sample(self, index):
        return {"x": np.zeros(1)}


class InPlace(dp.Backend):
    name = "in_place"

    def run(self, tasks):
        yield from self.run_here(tasks)


def parameters_of(function, bound=False):
    """Each parameter's place and default. Callers see neither the order of keywords nor the name of `*args`."""
    found = {}
    for place, parameter in enumerate(list(inspect.signature(function).parameters.values())[bound:]):
        default = REQUIRED if parameter.default is parameter.empty else f"default {parameter.default!r}"
        match parameter.kind:
            case parameter.VAR_POSITIONAL:
                found["*"] = f"from place {place}"
            case parameter.VAR_KEYWORD:
                found["**"] = "any keyword"
            case parameter.KEYWORD_ONLY:
                found[parameter.name] = f"keyword, {default}"
            case parameter.POSITIONAL_ONLY:
                found[parameter.name] = f"only place {place}, {default}"
            case _:
                found[parameter.name] = f"place {place}, {default}"
    return found


def constructor_of(cls):
    """The constructor's parameters, with the keywords that its `**options` hand on to its base classes."""
    found = {}
    for base in cls.__mro__:
        if inspect.isfunction(init := vars(base).get("__init__")):
            own = parameters_of(init, bound=True)
            handed_on = {name: text for name, text in own.items() if text.startswith("keyword") and name not in found}
            found |= handed_on if found else own
            if "**" not in own:
                break
    return found


def class_entries(path, cls):
    entries = {
        path: {base.__name__: "base class" for base in BASES if issubclass(cls, base) and cls is not base},
        f"{path}()": constructor_of(cls),
    }
    ours = {name for base in cls.__mro__ if base.__module__.startswith("datapipe") for name in vars(base)}
    names = {name for name in ours if not name.startswith("_") or name in PROTOCOLS} | set(HOOKS.get(cls, ()))
    for name in sorted(names):
        member = getattr(cls, name, None)
        if inspect.isroutine(member) and not isinstance(member, functools.cached_property):
            takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
            entries[f"{path}.{name}()"] = parameters_of(member, bound=takes_self)
        elif hasattr(cls, name):
            entries[path][name] = "attribute"
    return entries


def module_entries(module, names=None):
    entries = {}
    for name in module.__all__ if names is None else names:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if module is dp and name in dp.transforms.__all__ and value is getattr(dp.transforms, name):
            entries[path] = {"same as": f"datapipe.transforms.{name}"}
        elif inspect.isclass(value):
            entries |= class_entries(path, value)
        else:
            entries |= {f"{path}()": parameters_of(value)} if callable(value) else {path: {}}
    return entries


def imported(path, names=None):
    return lambda: module_entries(importlib.import_module(path), names)


def dlio_entries():
    """DLIO has a venv of its own, so empty modules stand in for it."""
    stand_in = types.ModuleType("dlio_benchmark")
    vars(stand_in).update(DataLoaderType=None, DatasetType=None, Shuffle=None, BaseDataLoader=object)
    with pytest.MonkeyPatch.context() as patch:
        for part in ["", ".common", ".common.enumerations", ".data_loader", ".data_loader.base_data_loader"]:
            patch.setitem(sys.modules, f"dlio_benchmark{part}", stand_in)
        try:
            return module_entries(importlib.import_module("datapipe.dlio"), ["DatapipeLoader"])
        finally:
            sys.modules.pop("datapipe.dlio", None)
            vars(dp).pop("dlio", None)


def instance_entries():
    """Attributes that exist only once an object is built."""
    loader = dp.DataLoader(OneSample())
    built = {
        "DataLoader": loader,
        "DataLoader.stats": loader.stats,
        "Dataset": loader.dataset,
        "MultiDataset": dp.MultiDataset(OneSample()),
        "split": dp.split(OneSample(), {"all": 1})["all"],
        "DataSpec.build": dp.DataSpec(OneSample()).build(),
    }
    return {
        name: {attribute: "attribute" for attribute in dir(value) if not attribute.startswith("_")}
        for name, value in built.items()
    }


def command_entries(path, command):
    entries, place = {path: {}}, 0
    for parameter in command.params:
        text = REQUIRED if parameter.required else f"default {parameter.default}"
        if parameter.param_type_name == "argument":
            entries[path][f"argument {place}"], place = text, place + 1
            continue
        kind = "switch" if parameter.is_flag else "repeatable" if parameter.multiple else "value"
        entries[path] |= dict.fromkeys(parameter.opts, f"{kind}, {text}")
        entries[path] |= dict.fromkeys(parameter.secondary_opts, "negated switch")
    for name, inner in getattr(command, "commands", {}).items():
        entries |= command_entries(f"{path} {name}", inner)
    return entries


def cli_entries():
    from datapipe.cli import main

    apps = []
    with pytest.MonkeyPatch.context() as patch:  # Only `main` is public, so see which app it runs.
        patch.setattr(typer.Typer, "__call__", lambda app, *args, **options: apps.append(app))
        main([])
    return {"main()": parameters_of(main)} | command_entries("datapipe", typer.main.get_command(apps[0]))


def keys_of(config, prefix=""):
    found = {}
    for key, value in config.items():
        if isinstance(value, dict):
            found |= {f"{prefix}{key}": "section"} | keys_of(value, f"{prefix}{key}.")
        else:
            found[f"{prefix}{key}"] = json.dumps(value)
    return found


def config_names(folder, prefix=""):
    for item in sorted(folder.iterdir(), key=lambda item: item.name):
        if item.is_dir():
            yield from config_names(item, f"{prefix}{item.name}/")
        elif item.name.endswith(".yaml"):
            yield prefix + item.name.removesuffix(".yaml")


def composed(names):
    """Configs as Hydra composes them, so that a key may move to a file in the defaults list."""
    places = {name: f"config_{number}" for number, name in enumerate(names)}
    # Composing is slow, so all options of groups are put side by side in one config.
    options = {name: name.rpartition("/") for name in places if "/" in name}
    overrides = [f"+{group}@{places[name]}={option}" for name, (group, _, option) in options.items()]
    with hydra.initialize_config_module("datapipe.conf", version_base="1.3"):
        together = hydra.compose(overrides=overrides)
        configs = {name: together[place] if name in options else hydra.compose(name) for name, place in places.items()}
    return {name: keys_of(OmegaConf.to_container(config)) for name, config in configs.items()}


def spec_entries():
    module = importlib.import_module("datapipe.spec")
    specs = {name: getattr(module, name)(*["path"] * (name == "DataSpec")) for name in SPECS}
    schemas = composed(f"datapipe_schema/{name}_spec" for name in ("data", "loader", "training"))
    return {name: keys_of(dataclasses.asdict(spec)) for name, spec in specs.items()} | schemas


SECTIONS = {
    **{f"datapipe{name}": imported(f"datapipe{name}") for name in WITH_ALL},
    "datapipe.spec": imported("datapipe.spec", SPECS),
    "datapipe.stats_file": imported("datapipe.stats_file", ["FieldStats", "Stats"]),
    "datapipe.dlio": dlio_entries,
    "built objects": instance_entries,
    "command line": cli_entries,
    "conf": lambda: composed(config_names(resources.files("datapipe.conf"))),
    "spec keys": spec_entries,
}


@functools.cache
def recorded():
    return json.loads(FIXTURE.read_text())


def breaks(released, now):
    """What code that was written for the `released` entries would trip over."""
    found = []
    for name, before in released.items():
        if (after := now.get(name)) is None:
            found.append(f"{name} is gone")
            continue
        for key in before | after:
            changed = after.get(key) != before[key] if key in before else after[key].endswith(REQUIRED)
            if changed:
                found.append(f"{name}: {key} was {before.get(key, 'absent')}, and is {after.get(key, 'gone')}")
    return found


@pytest.mark.parametrize("section", SECTIONS)
def test_nothing_that_was_released_is_removed_or_changed(section):
    found = breaks(recorded()[section], SECTIONS[section]())
    assert not found, "\n".join(found)


@pytest.mark.parametrize(
    ("later", "allowed"),
    [
        (lambda a, b=1, *, c=2, new=3: None, True),
        (lambda a, b=1, new=3, *, c=2: None, True),
        (lambda a, new=3, b=1, *, c=2: None, False),
        (lambda a, b=1, *, c=2, new: None, False),
        (lambda a, *, b=1, c=2: None, False),
        (lambda a, b=0, *, c=2: None, False),
        (lambda renamed, b=1, *, c=2: None, False),
        (lambda a, b=1: None, False),
    ],
)
def test_a_signature_may_gain_parameters_with_defaults_and_change_in_no_other_way(later, allowed):
    released = {"f()": parameters_of(lambda a, b=1, *, c=2: None)}
    assert (not breaks(released, {"f()": parameters_of(later)})) == allowed


@pytest.mark.parametrize("contract", MUST_DEFINE, ids=lambda contract: contract.__name__)
def test_a_subclass_has_no_more_to_define_than_it_had(contract):
    assert contract.__abstractmethods__ <= MUST_DEFINE[contract]


@pytest.mark.parametrize(("module", "name"), FORMATS.items())
def test_each_format_has_a_module_with_its_reader(module, name):
    assert getattr(importlib.import_module(f"datapipe.readers.{module}"), name) is getattr(readers, name)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_can_be_asked_for_by_name(name, tmp_path):
    with pytest.raises(FileNotFoundError):
        readers.open_reader(tmp_path / "absent", format=name)


def test_the_command_is_installed_and_runs_as_a_module(monkeypatch, capsys):
    (script,) = {point.value for point in metadata.entry_points(group="console_scripts", name="datapipe")}
    assert script == "datapipe.cli:main"
    monkeypatch.setattr(sys, "argv", ["datapipe", "backend", "list", "--json"])
    with pytest.raises(SystemExit) as stopped:
        runpy.run_module("datapipe", run_name="__main__")
    assert not stopped.value.code
    assert {row["name"] for row in json.loads(capsys.readouterr().out)} >= {"dali", "shards", "threads", "torch"}


def test_plugins_are_found_in_the_same_entry_point_groups(tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plugin\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text(
        f"[datapipe.readers]\none_sample = {__name__}:OneSample\n[datapipe.backends]\nin_place = {__name__}:InPlace\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with dp.DataLoader(readers.open_reader(tmp_path, format="one_sample"), backend="in_place") as loader:
        assert isinstance(loader.backend, InPlace)
        assert [batch["x"].tolist() for batch in loader] == [[[0]]]


def record_additions():
    known, blocks = recorded() if FIXTURE.exists() else {}, []
    for section, describe in SECTIONS.items():
        entries = known.setdefault(section, {})
        for name, entry in describe().items():
            before = entries.setdefault(name, {})
            before |= {key: text for key, text in entry.items() if key not in before}
    for section, entries in known.items():
        lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries))
        blocks.append(f" {json.dumps(section)}: {{\n{lines}\n }}")
    FIXTURE.write_text("{\n" + ",\n".join(blocks) + "\n}\n")


if __name__ == "__main__":
    record_additions()

"""Progress of a long pass over the data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from datapipe.base.options import flag
from datapipe.base.rng import globals_restored


@contextmanager
def reporter(label: str, progress: Any) -> Iterator[Callable[[int, int | None], Any]]:
    """A function of the work done and its total. `progress` is such a function itself, or whether to show a bar."""
    if callable(progress):
        yield progress
    elif flag("progress", progress):
        with globals_restored():  # Importing Rich draws from `random`.
            from rich.console import Console
            from rich.progress import Progress

        with Progress(console=Console(stderr=True)) as bar:
            task = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
    else:
        yield lambda done, total: None

"""The stages that DALI adds to a job."""

from collections.abc import Callable, Mapping

from tensordict import TensorDict

from datapipe.backends.dali.operators import Operators
from datapipe.backends.dali.runtime import DaliField, Runner, as_parts
from datapipe.base.batch import Batch, Stage
from datapipe.base.columns import Column, Stacked
from datapipe.base.errors import DataError
from datapipe.base.field_names import flatten, nest


class RunOperators(Stage):
    """Runs a user's `pipeline`. `layout(name)` gives DALI's names for the axes of a field."""

    action = "run the DALI pipeline on"
    changes_fields = True

    def __init__(self, operators: Operators, runner: Runner, layout: Callable[[str], str] | None) -> None:
        self._operators, self._runner, self._layout = operators, runner, layout

    def run(self, batch: Batch) -> None:
        for items in (part.items for part in batch.parts if part.items):
            if not isinstance(items[0], Mapping):
                raise DataError(f"it needs samples with named fields, not a {type(items[0]).__name__}. Return dicts.")
            items[:] = [item if isinstance(item, TensorDict) else nest(flatten(item)) for item in items]
        fields = {name: _for_dali(column) for name, column in batch.columns().items()}
        outputs = self._operators(self._runner, fields, list(batch.keys), self._layout or (lambda _: ""))
        batch.parts = as_parts(outputs, to_host=True)

    def release(self) -> None:
        self._runner.close()


def _for_dali(column: Column) -> DaliField:
    if isinstance(column, Stacked):
        return column.values
    samples = list(column.samples())
    return [value.cpu() for value in samples] if len({value.device for value in samples}) > 1 else samples


class Carry(Stage):
    """Passes a finished batch through DALI, and so onto the GPU if there is one."""

    kind, action = "collate", "carry"

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def run(self, batch: Batch) -> None:
        batch.data = self._runner.carry(batch.data)

    def release(self) -> None:
        self._runner.close()

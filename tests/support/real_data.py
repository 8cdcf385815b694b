"""Real public files, which lie beside the checkout, and the values that their reference libraries give."""

import json
from pathlib import Path

import numpy as np
import pytest

DATA = Path(__file__).resolve().parents[3] / "shared" / "data"
needs_real_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"{DATA} is absent")


def expected(*formats):
    """Test parameters: the entries of expected.json for these formats."""
    if not DATA.is_dir():
        return [pytest.param(None, marks=needs_real_data)]
    entries = json.loads((DATA / "expected.json").read_text())
    return [pytest.param(entry, id=entry["path"]) for entry in entries if entry["format"] in formats]


def assert_matches(tensor, facts):
    values = tensor.numpy()
    assert list(values.shape) == facts["shape"]
    assert values.dtype.name == facts["dtype"]
    assert np.isnan(values).sum() == facts["nans"]
    assert np.nansum(values, dtype=np.float64) == pytest.approx(facts["nansum"], rel=1e-9, abs=1e-12)
    for place, name in [(0, "first"), (-1, "last")] if values.size else []:
        value = values.flat[place].item()
        assert np.isnan(value) if facts[name] is None else value == facts[name]

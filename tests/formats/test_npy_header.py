"""NumPy parses a header with `ast`, whose state older Pythons share among threads."""

import ast
import gc
import io

import numpy as np

from datapipe.readers.encoded.decoding import decode


def test_a_sound_array_is_read_whenever_other_code_parses_during_a_collection():
    np.save(file := io.BytesIO(), np.arange(6).reshape(2, 3))
    pending, thresholds = [], gc.get_threshold()

    def parse_once(*_):
        if pending:
            ast.parse(pending.pop())

    gc.callbacks.append(parse_once)
    try:
        for allocations in range(1, 200):
            gc.collect(0)
            gc.set_threshold(allocations)
            pending[:] = ["1"]
            assert decode(file.getvalue(), "npy").tolist() == [[0, 1, 2], [3, 4, 5]]
            pending.clear()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(parse_once)

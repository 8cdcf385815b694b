"""What the tests that need DALI share. Importing this skips them where DALI is missing, except in CI on Linux."""

import os
import sys

import pytest

if sys.platform == "linux" and os.environ.get("CI") == "true":
    import nvidia.dali as dali
else:
    dali = pytest.importorskip("nvidia.dali")

fn = dali.fn

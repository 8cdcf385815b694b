"""Settings that can't work are refused when the object is made, with a message that says why."""

import numpy as np
import pytest
from PIL import Image
from toys import Counting

import datapipe as dp
from datapipe.readers import FileReader

BOX = [0, 0], [1, 1]
WRONG = {
    "must lie below bbox_max": lambda: dp.BoundingBoxFilter(["x"], *reversed(BOX)),
    "follow one input key": lambda: dp.BoundingBoxFilter(["x", "y"], *BOX, mask_key="inside"),
    "leave dependent_keys out": lambda: dp.BoundingBoxFilter(["x"], *BOX, mask_key="inside", dependent_keys=["u"]),
    "list the fields to rotate": lambda: dp.RandomRotate(),
    "or a direction such as": lambda: dp.RandomRotate(["x"], axis=[0, 0, 0]),
    "from 0 to 180, not 200": lambda: dp.RandomRotate(["x"], max_degrees=200),
    "axes must list some of": lambda: dp.RandomFlip(["x"], axes=[3]),
    "from 0 to 1, not 50": lambda: dp.RandomFlip(["x"], p=50),
    "an array axis for each direction": lambda: dp.RandomFlip(grids={"u": [0]}, axes=[0, 1]),
    "list the fields to flip": lambda: dp.RandomFlip(),
    "eps must be 0 or more": lambda: dp.Normalize(["u"], 0, 1, eps=-1),
    "carry their own channel_axis": lambda: dp.Normalize(["u"], stats_file="stats.json", channel_axis=0),
    "Try stats_file": lambda: dp.Normalize(["u"], stats="stats.json"),
    "at least one dataset": lambda: dp.MultiDataset(),
    "give 2 shares": lambda: dp.MultiDataset(Counting(), Counting()).weights([1]),
    'an integer or "auto"': lambda: dp.TrainingSpec(batch_size="large"),
    "source must be a path": lambda: dp.DataSpec(3),
    "as val_source and test_source": lambda: dp.DataSpec({"train": "a.h5", "val": "b.h5"}),
    'needs a "train" entry': lambda: dp.DataSpec("a.h5", splits={"val": 0.1}),
    "no effect without splits": lambda: dp.DataSpec("a.h5", split_by="file"),
}


@pytest.mark.parametrize("message", WRONG)
def test_the_setting_is_refused(message):
    with pytest.raises(dp.DataError, match=message):
        WRONG[message]()


def test_resize_takes_a_height_and_a_width_and_nothing_more(tmp_path):
    Image.new("RGB", (8, 6), (1, 2, 3)).save(tmp_path / "a.png")
    np.testing.assert_array_equal(FileReader(tmp_path, resize=(2, 5))[0][0]["image"], np.full((2, 5, 3), [1, 2, 3]))
    with pytest.raises(dp.DataError, match=r"or \(height, width\)"):
        FileReader(tmp_path, resize=(2, 5, 3))

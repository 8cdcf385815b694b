"""The Well's data sets: finding their files and statistics. `well_layout` reads a file."""

from typing import Any

import numpy as np

from datapipe.arrays import Location, Source
from datapipe.base.errors import DataError, choices, describe, listing
from datapipe.base.options import flag, plain
from datapipe.readers.hdf5.reader import open_hdf5
from datapipe.readers.hdf5.trajectories import TrajectoryFormat, TrajectoryReader
from datapipe.readers.well.layout import as_trajectories
from datapipe.storage.discovery import locate


class WellFormat(TrajectoryFormat):
    """Files in The Well's layout. `boundary_masks` is as for `WellReader`."""

    def __init__(self, *, boundary_masks: bool = False) -> None:
        self.boundary_masks = flag("boundary_masks", boundary_masks)

    def open(self, origin: Location) -> Source:
        return as_trajectories(open_hdf5(origin), self.boundary_masks)


class WellReader(TrajectoryReader, format=WellFormat()):
    """Reads files in The Well's layout. A sample is a trajectory or, with `time_window`, a window of one.

    Fields keep their names and stay apart. Beside them are "scalars/*", "grid/*", "time" and "boundary_conditions".
    In a window, whatever varies in time lies under "input" and "target".

    Args:
        path: A file, a folder of files or, with `split`, a data set's folder. Patterns, lists and URLs work too.
        split: The folder within the data set's "data" folder: "train", "valid" or "test".
        boundary_masks: Add each boundary's "boundaries/<name>/mask" and, if it has them, "values".
        **options: As for `ArrayReader`, but `time_window` needs no `axis`.
    """

    def __init__(self, path: Any, *, split: str | None = None, boundary_masks: bool = False, **options: Any) -> None:
        format = WellFormat(boundary_masks=boundary_masks)
        path, self._storage = plain(path), plain(options.get("storage_options"))
        self._folder = None
        if split is not None and isinstance(path, list | tuple):
            path = [_split_folder(locate(each, self._storage), split) for each in path]
        elif split is not None:
            self._folder = locate(path, self._storage)
            path = _split_folder(self._folder, split)
        elif not isinstance(path, list | tuple | dict) and options.get("file_pattern") is None:
            folder = locate(path, self._storage)
            if not folder.remote and (splits := _splits(folder.child("data"))):
                raise DataError(f"{folder} is a whole data set. Choose a part with split=: {listing(splits)}.")
        super().__init__(path, format=format, **options)

    def normalization(self, stats_file: Any = None, *, min_std: float = 1e-4) -> dict[str, Any]:
        """The arguments with which `Normalize` standardizes this reader's fields by the published statistics.

        Args:
            stats_file: The default is the "stats.yaml" of the data set from which `split` was taken.
            min_std: Smaller deviations are raised to this.
        """
        import yaml

        if stats_file is not None:
            file = locate(stats_file, self._storage if "://" in str(stats_file) else None)
        elif self._folder is not None:
            file = self._folder.child("stats.yaml")
        else:
            raise DataError("normalization needs stats_file, unless the reader has one data set's folder and a split.")
        if file.kind() != "file":
            raise FileNotFoundError(f"{file}: no such file. Download it, or make statistics with compute_stats.")
        stored = dict.fromkeys(key.removeprefix("input/").removeprefix("target/") for key in self.field_names)
        names = [name for name in stored if "/" not in name and name not in ("time", "boundary_conditions")]
        try:
            with file.blob().file() as stream:
                stats = yaml.safe_load(stream)
            means, stds = ({name: np.array(stats[kind][name], float) for name in names} for kind in ("mean", "std"))
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            raise DataError(
                f"{file} must give a mean and a std for each of {listing(names)} "
                f"({describe(error)}). Choose other fields, or make statistics with compute_stats."
            ) from error
        return {
            "input_keys": names,
            "means": {key: mean.tolist() for key, mean in means.items()},
            "stds": {key: np.maximum(std, min_std).tolist() for key, std in stds.items()},
        }


def _splits(folder: Location) -> list[str]:
    children = folder.children() if folder.kind() == "folder" else []
    return sorted(child.name for child, is_folder in children if is_folder and not child.name.startswith("."))


def _split_folder(folder: Location, split: str) -> Location:
    if folder.kind() is None:
        raise FileNotFoundError(f"{folder}: no such folder. With split, path is a data set's folder.")
    parent = folder.child("data") if folder.child("data").kind() == "folder" else folder
    if split not in (splits := _splits(parent)):
        raise DataError(f"{parent} has no folder {split!r}. {choices(split, splits, 'Splits')} Or leave out split.")
    return parent.child(split)

"""Formats and origins as a third party would write them, in a module that spawned workers can import."""

import numpy as np

from datapipe.arrays import ArrayReader, Format, MemoryArray, Origin, Source
from datapipe.readers import ZarrReader


class Run(Origin):
    def __init__(self, name, **arrays):
        self.name, self.arrays, self.version = name, arrays, 0

    def __str__(self):
        return self.name

    def stamp(self):
        return self.version

    def metadata(self):
        return {"run": self.name}


class InMemory(Format):
    origin_type = Run

    def open(self, origin):
        return Source({name: MemoryArray(values) for name, values in origin.arrays.items()})


class Table(Format):
    extensions = (".dat",)

    def __init__(self, *, scale=1):
        self.scale = scale

    def open(self, origin):
        with origin.blob().file() as file:
            return Source({"data": MemoryArray(self.scale * np.loadtxt(file))})


class TableReader(ArrayReader, format=Table()):
    pass


class HookReader(ArrayReader):
    extensions = (".hook",)

    def __init__(self, path, required, **options):
        super().__init__(path, **options)

    def _open_source(self, location):
        return Table().open(location)


class DoubledZarrReader(ZarrReader):
    extensions = (".doubled",)
    markers = ()

    def _open_source(self, location):
        source = super()._open_source(location)
        return Source({name: MemoryArray(2 * array.load()) for name, array in source.arrays.items()})


class PathOnlyReader(TableReader):
    extensions = (".only",)

    def __init__(self, path, colour="red"):
        super().__init__(path)

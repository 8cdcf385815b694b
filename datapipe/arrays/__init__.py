"""The array layer, which turns any format of named arrays into a reader.

A format subclasses `ArrayReader` and returns a `Source` of `Array` objects for a file. `layout` decides what a sample
of that file is, `index` numbers the samples of all files, and `reading` fills a batch.
"""

from datapipe.arrays.reader import ArrayReader
from datapipe.arrays.source import Array, MemoryArray, Source

__all__ = ["Array", "ArrayReader", "MemoryArray", "Source"]

"""Writes MDS data sets from columns that are already encoded, as MosaicML's `MDSWriter` lays them out."""

import bz2
import gzip
import hashlib
import itertools
import json
import struct

import zstandard

_COMPRESS = {"zstd": zstandard.compress, "gz": gzip.compress, "bz2": bz2.compress, "br": bytes}


def write_mds(folder, columns, samples, per_shard=8, compression=None, hashes=()):
    """`columns` maps a name to its encoding and its fixed size or None. A sample maps a name to bytes."""
    folder.mkdir(parents=True)
    names, shards = sorted(columns), []
    config = {
        "column_names": names,
        "column_encodings": [columns[name][0] for name in names],
        "column_sizes": [columns[name][1] for name in names],
        "compression": compression,
        "format": "mds",
        "version": 2,
    }
    text = json.dumps(config).encode()

    def described(name, data):
        return {"basename": name, "bytes": len(data), "hashes": {h: hashlib.new(h, data).hexdigest() for h in hashes}}

    for first in range(0, len(samples), per_shard):
        records = [
            b"".join(struct.pack("<I", len(sample[name])) for name in names if columns[name][1] is None)
            + b"".join(sample[name] for name in names)
            for sample in samples[first : first + per_shard]
        ]
        offsets = itertools.accumulate(map(len, records), initial=4 * len(records) + 8 + len(text))
        data = struct.pack(f"<{len(records) + 2}I", len(records), *offsets) + text + b"".join(records)
        name = f"shard.{len(shards):05}.mds"
        shards.append(config | {"samples": len(records), "raw_data": described(name, data), "zip_data": None})
        if compression:
            family = compression.partition(":")[0]
            name, data = f"{name}.{family}", _COMPRESS[family](data)
            shards[-1]["zip_data"] = described(name, data)
        (folder / name).write_bytes(data)
    (folder / "index.json").write_text(json.dumps({"shards": shards, "version": 2}))
    return folder

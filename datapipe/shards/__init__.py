"""The tensor shard format and its writer."""

"""The decoding that loose files, tars and MDS shards share."""

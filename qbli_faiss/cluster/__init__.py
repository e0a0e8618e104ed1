"""Feature extraction and shard hosting on Dask workers. Requires the `cluster` extra."""

"""Analysis of an archive of recordings, locally or on a Dask cluster."""

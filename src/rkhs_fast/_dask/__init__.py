"""Running functions on the chunks of Dask arrays. Only a call that was given one imports this."""

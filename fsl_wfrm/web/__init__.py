"""The page of `label` and the server of `serve`: thin routes over the library."""

"""Calls on Dask arrays. This package builds graphs of ordinary calls and primitives, for the caller's scheduler."""

"""Hands the same memory to a call as another library's arrays. Each library is imported on use."""

CHUNKS = 4  # of a Dask array


def as_library(library, array, axis=0):
    """A NumPy or CuPy array as `library` has it. Dask cuts it along `axis`."""
    if array is None or library in ("NumPy", "CuPy"):
        return array
    if library == "PyTorch":
        import torch

        return torch.from_dlpack(array)
    if library == "JAX":
        from bench.peers.with_jax import jnp  # in 64-bit mode

        return jnp.from_dlpack(array)
    import dask.array as da

    chunks = dict.fromkeys(range(array.ndim), -1) | {axis: -(-array.shape[axis] // CHUNKS)}
    return da.from_array(array, chunks=chunks, name=False, asarray=False)


def finished(library, *arrays):
    """These results, once a lazy or asynchronous library has worked them out."""
    if library == "Dask":
        import dask

        return dask.compute(*arrays)
    if library == "JAX":
        import jax

        return jax.block_until_ready(arrays)
    return arrays

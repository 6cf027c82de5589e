"""The kernels on a GPU, through CuPy."""

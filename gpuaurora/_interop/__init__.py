"""PyTorch's and JAX's arrays, which the rest of the package sees as NumPy's and CuPy's on the same memory."""

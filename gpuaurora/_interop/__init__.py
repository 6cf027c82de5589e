"""Other libraries' arrays: PyTorch's and JAX's, viewed as NumPy's or CuPy's, and pandas' and xarray's labels."""

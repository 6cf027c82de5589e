"""The primitives, once for NumPy and once for CUDA. `protocol` says what each does."""

"""Scalar formulas that NumPy runs and the kernels compile: the tracer, special functions and tail probabilities."""

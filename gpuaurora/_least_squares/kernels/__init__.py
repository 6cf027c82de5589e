"""The primitives of least squares, as launches of kernels/least_squares/."""

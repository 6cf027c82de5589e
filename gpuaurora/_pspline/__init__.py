"""Batched P-splines: their bases, their fit, and the choice of their smoothing parameters."""

"""Least squares: factorisation, rank and iterative refinement. `routes` says which method a call takes."""

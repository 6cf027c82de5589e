"""Optimisers and sparse solvers, with the interface of Aurora-GLM's ``aurora.core.optimization``."""

from gpuaurora.optimization.sparse_solvers import solve_sparse_penalized_ls

__all__ = ["solve_sparse_penalized_ls"]

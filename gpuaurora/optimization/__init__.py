"""Optimisers and sparse solvers, with the interface of Aurora-GLM's ``aurora.core.optimization``."""

from gpuaurora.optimization._interface import IRLS, LBFGS, ModifiedNewton, Newton, Optimizer, optimize
from gpuaurora.optimization.irls import irls
from gpuaurora.optimization.lbfgs import lbfgs
from gpuaurora.optimization.newton import modified_newton, newton_raphson
from gpuaurora.optimization.result import OptimizationResult
from gpuaurora.optimization.sparse_solvers import solve_sparse_penalized_ls

__all__ = [
    "IRLS",
    "LBFGS",
    "ModifiedNewton",
    "Newton",
    "OptimizationResult",
    "Optimizer",
    "irls",
    "lbfgs",
    "modified_newton",
    "newton_raphson",
    "optimize",
    "solve_sparse_penalized_ls",
]

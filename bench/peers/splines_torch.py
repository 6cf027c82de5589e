"""Batched smoothing by PyTorch."""

import torch

from bench.peers.with_torch import bind

__all__ = ["bind", "dense_cholesky"]


def dense_cholesky(B, y, penalty):
    """The Gram matrices of all series are one product of their masks with those of the shared basis."""
    n, k = B.shape
    grams = torch.addmm(penalty.ravel(), (~y.isnan()).to(y.dtype), (B[:, :, None] * B[:, None, :]).reshape(n, -1))
    factors = torch.linalg.cholesky_ex(grams.view(-1, k, k)).L
    return (torch.cholesky_solve((y.nan_to_num() @ B)[..., None], factors)[..., 0] @ B.T,)

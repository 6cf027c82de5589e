"""Launchers for batched Householder QR in LAPACK's ``geqrf`` form, and for products with its Q."""

import math
from functools import cache

import numpy as np

from gpuaurora._batch.broadcasting import batch_of
from gpuaurora._device.backend import primitive
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.source import c_type
from gpuaurora._device.structs import integers, operand_fields
from gpuaurora._device.teams import Team
from gpuaurora._linalg.rules import NEGLIGIBLE_SQUARE, is_behind
from gpuaurora._linalg.twins import householder as twins
from gpuaurora._trace.tracer import constants, device_function
from gpuaurora._types import Array

_COLUMN_DOUBLES = 6  # the size of struct Column in kernels/linalg/qr.cu
_RESIDENT_THREADS = 384  # per multiprocessor: few enough that each keeps its part of a column in registers


def _workspace_doubles(team: Team, n: int, p: int) -> tuple[int, int]:
    """A team's workspace in doubles: for the Householder vector and the Columns, and for a copy of the matrix."""
    height = team.rows * (team.depth or math.ceil(n / team.rows))
    width = team.columns * math.ceil(p / team.columns)
    return height + _COLUMN_DOUBLES * width, height * width


@cache
def _qr_kernel(backend: KernelBackend, team: Team, axes: int, dtype: np.dtype, by_norm: bool) -> Kernel:
    config = {"QrTeam": f"Team<{team.rows}, {team.columns}, true>", "HELD": team.depth, "BY_NORM": by_norm}
    config |= {"AXES": axes, "AType": c_type(dtype), "IndexType": "int" if team.depth else "long long"}
    config["COLUMN_DOUBLES"] = _COLUMN_DOUBLES
    doubles = _workspace_doubles(team, 0, team.columns)[0] if team.depth else 0
    threads, rules = max(team.size, 64), constants(NEGLIGIBLE_SQUARE=NEGLIGIBLE_SQUARE) + device_function(is_behind)
    config["BLOCKS"] = max(_RESIDENT_THREADS // threads, 1)
    return backend.compile(KernelSpec("linalg/qr", config, team.size, threads, doubles, {"rules.h": rules}))


@primitive(twins.qr)
def qr(backend: KernelBackend, A: Array, by_norm: bool, order: Array | None = None) -> tuple[Array, Array, Array]:
    """Factor ``A[..., pivot] = QR``. Returns the reflectors and tau, as ``geqrf`` does, and `pivot`.

    With `by_norm`, each step takes the column of largest remaining norm. Otherwise the columns are taken in `order`, or
    from left to right if that is None.
    """
    *leading, n, p = A.shape
    count, team = math.prod(leading), backend.teams.qr_team(n, p)
    reflectors, tau, pivot = (
        backend.xp.empty(A.shape),
        backend.xp.empty((*leading, min(n, p))),
        backend.xp.empty((*leading, p), np.int64),
    )
    axes, fields = operand_fields(backend, tuple(leading), ((A, 2),))
    kernel = _qr_kernel(backend, team, axes, A.dtype, by_norm)
    doubles = sum(_workspace_doubles(team, n, p))
    chunk_size = max(count if team.depth else min(count, 4 * backend.scratch_size // max(doubles, 1)), 1)
    overflow = None if team.depth else backend.xp.empty((chunk_size, doubles))
    for first in range(0, count if p else 0, chunk_size):
        jobs = min(chunk_size, count - first)
        kernel(
            jobs,
            integers(*fields, n, p, first, jobs, backend.address(order)),
            reflectors,
            tau,
            pivot,
            overflow,
            size=n * p * (4 + p / 4),
        )
    return reflectors, tau, pivot


@cache
def _apply_kernel(backend: KernelBackend, lanes: int, axes: int, dtype: np.dtype) -> Kernel:
    config = {"VectorTeam": f"Team<1, {lanes}>", "AXES": axes, "VType": c_type(dtype)}
    return backend.compile(KernelSpec("linalg/apply_q", config, lanes, max(lanes, 128)))


@primitive(twins.apply_q)
def apply_q(backend: KernelBackend, reflectors: Array, tau: Array, v: Array, transpose: bool) -> Array:
    """``Q v`` or ``Q'v`` for vectors ``(..., n)``."""
    operands = (reflectors, 2), (tau, 1), (v, 1)
    batch, n = batch_of(*operands), v.shape[-1]
    axes, fields = operand_fields(backend, batch, operands)
    out = backend.xp.empty((*batch, n))
    kernel = _apply_kernel(backend, backend.teams.lanes(4 if n <= 64 else 32 if n <= 4096 else 1024), axes, v.dtype)
    kernel(
        math.prod(batch),
        integers(*fields, n, tau.shape[-1], math.prod(batch), transpose),
        out,
        size=2 * n * tau.shape[-1],
    )
    return out

"""Launches the QR kernel that keeps its reflectors, and the products with its Q."""

import math
from functools import cache

import cupy
import numpy as np

from gpuaurora._backend.cuda.launch import Kernel, address, describe, integers
from gpuaurora._backend.cuda.source import c_type
from gpuaurora._backend.cuda.teams import Team, power_of_two
from gpuaurora._rows import batch_of
from gpuaurora._types import Array

_COLUMN_DOUBLES = 6  # the size of the kernel's Column
_RESIDENT_THREADS = 384  # on a multiprocessor, which leaves each the registers for its column and the reflector
_OVERFLOW_DOUBLES = 2**27  # working copies of large matrices are made for this many entries at a time


def _qr_team(n: int, p: int) -> Team:
    """A depth of 0 means that the matrix is too large for a block's registers."""
    rows, columns = power_of_two(n / 32), max(power_of_two(p), 4)
    if rows > 32 or rows * columns > 512:
        return Team(32, 16, 0)
    return Team(rows, columns, max(8 * math.ceil(n / rows / 8), 8))


def _bookkeeping(team: Team, n: int, p: int) -> tuple[int, int]:
    """The doubles that a team needs for its reflector and its Columns, and for a working copy of the matrix."""
    height = team.rows * (team.depth or math.ceil(n / team.rows))
    width = team.columns * math.ceil(p / team.columns)
    return height + _COLUMN_DOUBLES * width, height * width


@cache
def _qr_kernel(device: int, team: Team, axes: int, dtype: np.dtype, by_norm: bool) -> Kernel:
    config = {"QrTeam": f"Team<{team.rows}, {team.columns}, true>", "HELD": team.depth, "BY_NORM": by_norm}
    config |= {"AXES": axes, "AType": c_type(dtype), "IndexType": "int" if team.depth else "long long"}
    config["COLUMN_DOUBLES"] = _COLUMN_DOUBLES
    doubles = _bookkeeping(team, 0, team.columns)[0] if team.depth else 0
    threads = max(team.size, 64)
    return Kernel("qr", config | {"BLOCKS": max(_RESIDENT_THREADS // threads, 1)}, team.size, threads, doubles)


def qr(A: Array, by_norm: bool, order: Array | None = None) -> tuple[Array, Array, Array]:
    *leading, n, p = A.shape
    count, team = math.prod(leading), _qr_team(n, p)
    reflectors, tau, pivot = cupy.empty(A.shape), cupy.empty((*leading, min(n, p))), cupy.empty((*leading, p), np.int64)
    axes, fields = describe(tuple(leading), ((A, 2),))
    kernel = _qr_kernel(A.device.id, team, axes, A.dtype, by_norm)
    doubles = sum(_bookkeeping(team, n, p))
    run = max(count if team.depth else min(count, _OVERFLOW_DOUBLES // max(doubles, 1)), 1)
    overflow = None if team.depth else cupy.empty((run, doubles))
    for first in range(0, count if p else 0, run):
        jobs = min(run, count - first)
        kernel(jobs, integers(*fields, n, p, first, jobs, address(order)), reflectors, tau, pivot, overflow)
    return reflectors, tau, pivot


@cache
def _apply_kernel(device: int, lanes: int, axes: int, dtype: np.dtype) -> Kernel:
    config = {"VectorTeam": f"Team<1, {lanes}>", "AXES": axes, "VType": c_type(dtype)}
    return Kernel("apply_q", config, lanes, max(lanes, 128))


def apply_q(reflectors: Array, tau: Array, v: Array, transpose: bool) -> Array:
    operands = (reflectors, 2), (tau, 1), (v, 1)
    batch, n = batch_of(*operands), v.shape[-1]
    axes, fields = describe(batch, operands)
    out = cupy.empty((*batch, n))
    kernel = _apply_kernel(v.device.id, 4 if n <= 64 else 32 if n <= 4096 else 1024, axes, v.dtype)
    kernel(math.prod(batch), integers(*fields, n, tau.shape[-1], math.prod(batch), transpose), out)
    return out

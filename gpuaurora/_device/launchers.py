"""The primitives as launches of the files in kernels/, for any device that can compile them."""

from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from gpuaurora._pspline import kernels as bands
from gpuaurora._least_squares.kernels import cross
from gpuaurora.optimization import _kernels as descent
from gpuaurora._device import elementwise
from gpuaurora._linalg import householder
from gpuaurora._glm import kernels as irls
from gpuaurora._least_squares.kernels import qr as least_squares
from gpuaurora._linalg import products
from gpuaurora._device.kernel import Device
from gpuaurora._glm.state import Limits
from gpuaurora._glm.state import Scheme
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._batch.rows import Rows


class KernelBackend(Device):
    """Each launcher takes the device first, and so is its method."""

    def __init__(self) -> None:
        self.bands, self.descent = self._bound(bands), self._bound(descent)
        vars(self.bands).update(PIECE=bands.PIECE, nonzero_splines=self.nonzero_splines)

    def _bound(self, module: ModuleType) -> Any:
        return SimpleNamespace(**{name: partial(getattr(module, name), self) for name in module.__all__})

    fold_parts = least_squares.fold
    merge = least_squares.merge
    gram_parts = least_squares.gram
    solve = least_squares.solve
    gradient_parts = least_squares.gradient
    correct = least_squares.correct
    span_cross = cross.span_cross
    scan_cross = cross.scan_cross
    factor_cross = cross.factor_cross
    fit_cross = cross.fit_cross
    sweep_parts = irls.sweep
    advance = irls.advance
    cholesky = irls.cholesky_factors
    dot = products.dot
    leverage = elementwise.leverage
    map = elementwise.apply
    qr = householder.qr
    apply_q = householder.apply_q

    def fit(self, rows: Rows, solution: Solution, settings: Settings, by_cholesky: bool = False) -> None:
        if by_cholesky or not least_squares.fit_at_once(self, rows, solution, settings, False):
            super().fit(rows, solution, settings, by_cholesky)

    def fit_shared(self, rows: Rows, solution: Solution) -> None:
        if not least_squares.fit_at_once(self, rows, solution, Settings(0.0), True):
            super().fit_shared(rows, solution)

    def iterate(self, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> None:
        if not irls.iterate_at_once(self, rows, solution, scheme, limits):
            super().iterate(rows, solution, scheme, limits)

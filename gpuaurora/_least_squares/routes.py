"""Chooses the method that a least-squares call tries first. Models that it cannot fit accurately fall back on QR."""

from collections.abc import Callable
from enum import Enum, auto

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.cross import LARGEST_SCAN, WIDEST_SCAN, build_window_trees, scan_products
from gpuaurora._least_squares.exact import FirstPass
from gpuaurora._least_squares.fit import LinearOptions, factor_design, fit_linear
from gpuaurora._least_squares.kernels.cross import fit_cross
from gpuaurora._least_squares.long_windows import fit_windows
from gpuaurora._least_squares.passes import fit_by_cross_products, fit_by_normal_equations, fit_by_qr, fit_shared
from gpuaurora._least_squares.records import Settings, Solution, schemas


class Route(Enum):
    SCAN = auto()  # the covariates' cross products are summed once
    WINDOWS = auto()  # each window adds up nodes of a tree of partial Gram matrices
    SHARED_DESIGN = auto()  # the design is factored once
    NORMAL_EQUATIONS = auto()  # a Gram matrix in one double, and refinement
    CROSS_PRODUCTS = auto()  # a Gram matrix in two doubles, which needs no second pass
    QR = auto()  # Householder QR, and refinement


def choose_route(backend: Backend, rows: Rows, options: LinearOptions, shares_design: bool, overlapping: bool) -> Route:
    """The first route whose condition holds. docs/benchmarks.md has what each gains over QR."""
    n, p, method = rows.n, rows.p, options.method
    is_scan = rows.column is not None and rows.count > 0 and n > 0
    # Cholesky in two doubles costs more than a short model saves by it. The crossover is empirical.
    is_long = n >= max(3 * p + 8, p * p / 16)
    table = (
        (Route.SCAN, is_scan and p <= WIDEST_SCAN and n * schemas(p).cross.size <= LARGEST_SCAN),
        (Route.WINDOWS, overlapping and rows.count > 0 and n > backend.short_window),
        # With norm pivoting, a model's own gaps can change which of the shared columns it keeps.
        (Route.SHARED_DESIGN, shares_design and not (rows.omit and options.pivoting == "norm")),
        (Route.NORMAL_EQUATIONS, method == "cholesky" and p <= backend.widest_gram),
        (Route.CROSS_PRODUCTS, method in ("auto", "cholesky") and p <= backend.widest_pack and is_long),
    )
    return next((route for route, holds in table if holds), Route.QR)


_FIRST_PASSES = {Route.NORMAL_EQUATIONS: fit_by_normal_equations, Route.CROSS_PRODUCTS: fit_by_cross_products}


def prepare_linear(
    backend: Backend, rows: Rows, options: LinearOptions, shares_design: bool, overlapping: bool
) -> Callable[[Rows], Outcome]:
    """Do the work that all these models share. Returns the function that fits a chunk of them."""
    route = choose_route(backend, rows, options, shares_design, overlapping)
    first_pass: FirstPass = _FIRST_PASSES.get(route, fit_by_qr)
    shared = None
    if route is Route.SCAN and (cross := scan_products(backend, rows, options.min_rows)):

        def first_pass(backend: Backend, part: Rows, solution: Solution, settings: Settings) -> None:
            fit_cross(backend, cross(part), solution, settings, False)

    elif route is Route.WINDOWS:
        build_window_trees(backend, rows)
        first_pass = fit_windows
    elif route is Route.SHARED_DESIGN and (shared := factor_design(backend, rows, options)):
        first_pass = fit_shared
    return lambda part: fit_linear(backend, part, options, first_pass, shared)

"""Launches the kernels that form and use cross products in two doubles."""

from dataclasses import replace
from functools import cache

from gpuaurora._least_squares.kernels.binding import Form
from gpuaurora._least_squares.kernels.binding import bind
from gpuaurora._least_squares.kernels.binding import solution_struct
from gpuaurora._least_squares.kernels.binding import team_kernel
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._least_squares.kernels.qr import model_doubles
from gpuaurora._least_squares.kernels.qr import settings_struct
from gpuaurora._least_squares.records import LEAF_ROWS
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._least_squares.records import layouts
from gpuaurora._batch.rows import Rows
from gpuaurora._types import Array


@cache
def _span_kernel(form: Form, fan: int, words: int) -> Kernel:
    config = form.config | {"LEAF_ROWS": LEAF_ROWS, "FAN": fan, "WORDS": words}
    doubles = words * layouts(form.p).triangle.size if form.device.on_host else 0
    return form.device.compile(Recipe("span_cross", config, 1, 128, doubles))


def span_cross(device: Device, rows: Rows, fan: int, levels: int, words: int = 2) -> Array:
    # The tree rides in the place of a scanned column, so that it is located as the model's other arrays are.
    form, argument, _ = bind(device, replace(rows, column=rows.extras["tree"]))
    layout = layouts(rows.p)
    cross = device.xp.empty((rows.count, layout.cross_size(words)))
    kernel = _span_kernel(form._replace(p=rows.p, column=None, height=0), fan, words)
    jobs = rows.count * (1 if device.on_host else layout.triangle.size)
    kernel(jobs, argument, rows.X.shape[-2], levels, cross, size=8 * (LEAF_ROWS + fan))
    return cross


@cache
def _scan_kernel(form: Form) -> Kernel:
    team = form.device.teams.SCAN_TEAM
    config = {
        "BLOCKS": 3 if form.p <= 12 and form.weights is None else 2,
        "ScanTeam": team.spelled,
        "SCAN_ROWS": team.depth,
    }
    return form.device.compile(Recipe("scan_cross", form.config | config, team.size, 128, packs=True))


def scan_cross(device: Device, rows: Rows, others: Array, weights: Array | None, shared: Array) -> Array:
    form, argument, _ = bind(device, replace(rows, weights=weights))
    team, xp = device.teams.SCAN_TEAM, device.xp
    padded = xp.zeros((len(others), rows.n + -rows.n % (team.size * team.depth)))
    padded[:, : rows.n] = others
    cross, bounds = xp.empty((rows.count, layouts(rows.p).cross.size)), abs(others).max(axis=1)
    kernel = _scan_kernel(form._replace(height=0))
    kernel(rows.count, argument, padded, padded.shape[1], weights, bounds, shared, cross, size=rows.n / 4)
    return cross


@cache
def _factor_kernel(device: Device, p: int) -> Kernel:
    team = device.teams.solve_team(p)
    return team_kernel("factor_cross", {"P": p, "SolveTeam": team.spelled}, device, team, layouts(p).cross.size)


def factor_cross(device: Device, cross: Array, p: int) -> Array:
    kernel, count = _factor_kernel(device, p), len(cross)
    triangles = device.xp.empty((count, layouts(p).triangle.size))
    kernel(count, cross, count, triangles, kernel.overflow(count), size=4 * p)
    return triangles


def cross_fit_doubles(p: int) -> int:
    """The size of the kernels' CrossFit."""
    layout = layouts(p)
    return 2 * layout.cross.size + layout.factor.size + model_doubles(p) + layout.sums.size


@cache
def _fit_kernel(device: Device, p: int) -> Kernel:
    team = device.teams.solve_team(p)
    return team_kernel("fit_cross", {"P": p, "SolveTeam": team.spelled}, device, team, cross_fit_doubles(p))


def fit_cross(
    device: Device, cross: Array, solution: Solution, settings: Settings, overlapping: bool, models: Array | None = None
) -> None:
    """`cross` may have a middle axis of parts, which add up."""
    count, p, parts = len(cross), solution.coef.shape[1], cross.shape[1] if cross.ndim == 3 else 1
    kernel = _fit_kernel(device, p)
    state = solution_struct(device, solution), settings_struct(device, settings, refine=True)
    kernel(count, cross, parts, models, count, *state, int(overlapping), kernel.overflow(count), size=5 * p + parts)

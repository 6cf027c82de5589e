"""What must hold of any fit over groups, rolling windows or a scan."""

from dataclasses import dataclass, replace

import numpy as np
import pytest

import gpuaurora as ga
from tests import drawing
from tests.checks import assert_equal
from tests.conftest import NUMPY
from tests.drawing import STRIDES, Model, Stack, draw_powers, on_each_backend, pick, scaled, seeds
from tests.judging import assert_same_answers, judge, naming


@dataclass(frozen=True, repr=False)
class Grouped(Stack):
    labels: np.ndarray = None

    def fit(self, backend, **options):
        return super().fit(backend, over=ga.Groups(self.labels), **options)

    def models(self):
        whole = self.model(())
        return [replace(whole.rows(self.labels == label), index=(k,)) for k, label in enumerate(np.unique(self.labels))]

    def with_rows(self, order):
        return replace(super().with_rows(order), labels=self.labels[order])


@dataclass(frozen=True, repr=False)
class Rolled(Stack):
    window: int | None = None
    labels: np.ndarray | None = None

    @property
    def min_rows(self):
        return self.options.get("min_rows", self.window or self.X.shape[-1])

    def fit(self, backend, **options):
        return super().fit(backend, over=ga.Rolling(self.window, groups=self.labels), **options)

    def models(self):
        whole, labels = self.model(()), np.zeros(len(self.y)) if self.labels is None else self.labels
        for i, label in enumerate(labels):
            so_far = np.flatnonzero(labels[: i + 1] == label)
            yield replace(whole.rows(so_far[-(self.window or len(so_far)) :]), index=(i,))


@dataclass(frozen=True, repr=False)
class Scanned(Stack):
    columns: np.ndarray = None
    missing: int | None = None

    def fit(self, backend, **options):
        columns = STRIDES[self.strides["y"]](backend, self.columns)
        return super().fit(backend, over=ga.Scan(columns, self.missing), **options)

    def models(self):
        whole = self.model(())
        for b, column in enumerate(np.where(self.columns == self.missing, np.nan, self.columns)):
            yield Model((b,), np.column_stack([whole.X, column]), whole.y, whole.weights, whole.offset)

    def with_rows(self, order):
        return replace(super().with_rows(order), columns=self.columns[:, order])


def draw_table(rng, seed, n, p):
    """One long table. Every third seed is a GLM."""
    generalised = seed % 3 == 2
    X = drawing.draw_designs(rng, (), n, min(p, 6) if generalised else p, worst=7 if generalised else 10)
    weights = pick(rng, None, drawing.draw_weights(rng, n, spread=1))
    if generalised:
        family, link = pick(rng, ("binomial", "logit"), ("poisson", "log"), ("gamma", "log"))
        call, y, options = ga.glm, drawing.draw_outcome(rng, X, (n,), family, link), {"family": family, "link": link}
    else:
        call, y, options = ga.lstsq, drawing.draw_response(rng, X, (n,)), pick(rng, {}, {}, {"method": "cholesky"})
    X = scaled(X, draw_powers(rng, X, X.shape[-1], pick(rng, 0, 30, 200)))
    return drawing.spoil(rng, Stack(call, X, y, weights, options=options))


def draw_labels(rng, n):
    """Groups of very unequal sizes, sorted or not, as numbers or text."""
    labels = rng.geometric(pick(rng, 0.15, 0.6), n) * 7 - 20
    return pick(rng, labels, np.sort(labels), labels.astype(str), labels / 2)


def draw_groups(seed):
    rng = np.random.default_rng([3, seed])
    n = pick(rng, rng.integers(1, 60), *[rng.integers(60, 500)] * 3, rng.integers(1500, 2500))
    return Grouped(**vars(draw_table(rng, seed, n, drawing.draw_shape(rng, 40)[1])), labels=draw_labels(rng, n))


def draw_rolling(seed):
    rng = np.random.default_rng([4, seed])
    p = drawing.draw_shape(rng, 10)[1]
    window = pick(rng, None, *[int(p + rng.integers(0, 40))] * 2, int(rng.integers(250, 330)))
    n = rng.integers(1, 90) if seed % 3 == 2 else (window or 280) + rng.integers(0, 90)
    table = draw_table(rng, seed, n, p)
    if rng.random() < 0.6:
        table.options["min_rows"] = int(rng.integers(1, min(window or n, p + 9) + 1))
    return Rolled(**vars(table), window=window, labels=pick(rng, None, None, draw_labels(rng, n)))


def draw_scan(seed):
    rng = np.random.default_rng([5, seed])
    n, p = drawing.draw_shape(rng, 34, 1100)
    table = draw_table(rng, seed, n, p)
    columns = rng.binomial(2, rng.random((7, 1)) ** 3, (7, n)).astype(pick(rng, np.int8, np.int8, np.float32, float))
    if columns.dtype == float:
        columns[0] = table.X[:, -1]
        columns[1] = np.ldexp(rng.normal(size=n), rng.integers(-300, 300))
    missing = pick(rng, None, -1)
    if missing or columns.dtype.kind == "f":
        columns[4:][rng.random((3, n)) < 0.1] = missing or np.nan
    return Scanned(**vars(table), columns=columns, missing=missing)


NUMPY_SEEDS, KERNEL_SEEDS = 6, 1
every_layout = pytest.mark.parametrize(
    "draw", [draw_groups, draw_rolling, draw_scan], ids=["groups", "rolling", "scan"]
)


@every_layout
@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_every_status_and_estimate_is_right(backend, seed, draw):
    table = draw(seed)
    judge(table.fit(backend), table, table.models(), most=8 if table.call is ga.lstsq else 3)


@every_layout
@pytest.mark.parametrize("seed", seeds(KERNEL_SEEDS))
def test_the_backends_agree(kernels, seed, draw):
    table = draw(seed)
    assert_same_answers(table.fit(kernels), table.fit(NUMPY, device="numpy"), table)


@every_layout
@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
@pytest.mark.sampled
def test_rescaling_a_column_rescales_its_coefficient(backend, seed, draw):
    table, rng = draw(seed), np.random.default_rng(seed)
    powers = draw_powers(rng, table.X, table.X.shape[-1], 450)
    units = np.ldexp(1.0, np.append(powers, 0) if draw is draw_scan else powers)
    assert_same_answers(replace(table, X=scaled(table.X, powers)).fit(backend), table.fit(backend), table, units)


@pytest.mark.parametrize("draw", [draw_groups, draw_scan], ids=["groups", "scan"])
@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_the_order_of_the_rows_does_not_matter(backend, seed, draw):
    table = draw(seed)
    shuffled = table.with_rows(np.random.default_rng(seed).permutation(len(table.y)))
    assert_same_answers(shuffled.fit(backend), table.fit(backend), table)


def assert_same_bits(part, whole, chosen, table, names=None):
    for name in names or whole.raw.field_names():
        with naming(table, name):
            assert_equal(getattr(part, name), getattr(whole, name)[chosen])


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_a_group_has_the_same_bits_without_the_others(backend, seed):
    table, rng = draw_groups(seed), np.random.default_rng(seed)
    labels = np.unique(table.labels)
    chosen = np.unique(rng.integers(len(labels), size=3))
    part = table.with_rows(np.flatnonzero(np.isin(table.labels, labels[chosen])))
    alone, whole = part.fit(backend), table.fit(backend)
    # What a group cannot estimate is masked only if the other groups can.
    names = ("_solution", "status", "rank", "dispersion") if (whole.status[chosen] != ga.Status.OK).any() else None
    assert_same_bits(alone, whole, chosen, table, names)


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
@pytest.mark.sampled
def test_a_scanned_column_has_the_same_bits_among_any_others(backend, seed):
    table, rng = draw_scan(seed), np.random.default_rng(seed)
    chosen = rng.integers(len(table.columns), size=rng.integers(2, 20))
    assert_same_bits(replace(table, columns=table.columns[chosen]).fit(backend), table.fit(backend), chosen, table)


@on_each_backend(NUMPY_SEEDS, KERNEL_SEEDS)
def test_a_window_does_not_see_later_rows(backend, seed):
    table, rng = draw_rolling(seed), np.random.default_rng(seed)
    cut = rng.integers(len(table.y)) + 1
    changed = replace(table, y=np.concatenate([table.y[:cut], table.y[cut:][::-1]]))
    assert_same_bits(changed.fit(backend)[:cut], table.fit(backend), slice(cut), table)

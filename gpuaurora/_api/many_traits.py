"""Plans a least-squares scan of many traits that keeps only the scanned term, so that matrix products do the work."""

from dataclasses import replace
from itertools import pairwise
from typing import cast

import numpy as np

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Deferred, Rows
from gpuaurora._batch.sorting import stable_order
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import rows_of_matrix
from gpuaurora._device.host import to_host
from gpuaurora._execution.chunk_size import ChunkSize
from gpuaurora._execution.plan import FitChunk, Plan
from gpuaurora._execution.run import run
from gpuaurora._layouts.scan import Scan
from gpuaurora._least_squares.fit import LinearOptions
from gpuaurora._least_squares.traits import Pairs, TraitScan
from gpuaurora._results.linear import LinearFit
from gpuaurora._types import Array

_FEWEST_TRAITS = 4  # that repay a float64 copy of the columns. Chosen by timing on the CPU
_FEWEST_PAIRS = 4  # for each trait, that repay its residuals. Chosen likewise
_MOST_PAIRS = 2**24  # in a batch chunk, whose results are copied into those of the call
_MANY_COLUMNS = 128  # from which a trait is refitted by a scan of its own, and not pair by pair
_NORM = "response norm"  # which the fit holds beside its fields, for `lr_test`
_FIELDS = {*LinearFit._scanned_fields, "statistic", "pvalue", "log10_pvalue", "df_resid", "dispersion"}


def takes_products(plan: Plan[LinearFit], options: LinearOptions) -> bool:
    over, rows = plan.over, plan.rows
    if not isinstance(over, Scan) or not over.last_term_only:
        return False
    shares_weights = rows.weights is None or rows.weights.ndim == 1
    has_pairs = rows.count >= _FEWEST_TRAITS and rows.n > 0 and over._columns.shape[0] > 0
    if has_pairs and over._pairs is not None:
        over.check(rows)
        has_pairs = len(over._pairs[0]) >= _FEWEST_PAIRS * np.count_nonzero(np.bincount(over._pairs[0])) > 0
    return has_pairs and options.is_plain and shares_weights and _FIELDS.issuperset(plan.options.keep or ())


def _traits_at_a_time(backend: Backend, n: int) -> int:
    """So few that their residuals fit."""
    return max(8 * backend.scratch_size // n, 32)


def _chunk_size(backend: Backend, rows: Rows) -> ChunkSize:
    """Whole traits, if their results fit. Chosen pairs need room for their indices too."""
    if len(rows.batch) == 1:
        return ChunkSize(24, _MOST_PAIRS // 4)
    return ChunkSize(8, min(_traits_at_a_time(backend, rows.n) * rows.batch[-1], _MOST_PAIRS))


class _Fitter:
    """Fits the batch chunks of `plan`."""

    def __init__(self, plan: Plan[LinearFit], options: LinearOptions, backend: Backend, rows: Rows) -> None:
        self.plan, self.backend, self.missing = plan, backend, rows.missing
        self.scan, self.matrices = TraitScan.of(backend, rows, options), cast(Deferred, rows.deferred)

    def _refit(self, chunk: Rows, y: Array, numbers: Array, pairs: Pairs | None, fields: dict[str, Array]) -> None:
        """Fit the pairs whose `coef` is NaN by the ordinary plan, and write their results into `fields`."""
        backend, plan = self.backend, self.plan
        left = backend.get(backend.xp.flatnonzero(backend.xp.isnan(fields["coef"])))
        if not len(left):
            return
        traits, columns = np.divmod(left, len(numbers)) if pairs is None else (pairs[0][left], pairs[1][left])
        options = plan.options._replace(
            keep=LinearFit._scanned_fields, on_status="ignore", device=backend.name, progress=False
        )
        weights = None if chunk.weights is None else backend.put(chunk.weights)
        covariates = Rows(backend.put(chunk.X), y, weights, (len(y),), chunk.omit)

        def fit_pairs(rows: Rows, traits: Array, at: Array | slice) -> None:
            over = cast(Scan, plan.over)._of_pairs(traits, numbers[columns[at]])
            fit, places = run(replace(plan, rows=rows, over=over, options=options)), backend.put(left[at])
            for name, values in fields.items():
                values[places] = backend.put(fit._stored[name]).ravel()

        counts = np.bincount(traits)
        for trait in np.flatnonzero(counts >= _MANY_COLUMNS).tolist():
            at = slice(*np.searchsorted(traits, [trait, trait + 1]))
            fit_pairs(replace(covariates, y=y[trait], batch=()), 0 * traits[at], at)
        if (few := (counts < _MANY_COLUMNS)[traits]).any():
            fit_pairs(covariates, traits[few], few)

    def _fields(self, chunk: Rows, y: Array, numbers: Array, pairs: Pairs | None = None) -> dict[str, Array]:
        """The flat fields of the traits `y` with the columns of these `numbers`. Any `pairs` are sorted by trait."""
        backend, xp = self.backend, self.backend.xp

        def columns_at(at: slice) -> Array:
            return rows_of_matrix(backend, self.matrices.column, numbers[at])

        if self.scan is None:
            count = len(y) * len(numbers) if pairs is None else len(pairs[0])
            dtypes = {"aliased": bool, "nobs": np.int64, "rank": np.int64, "status": np.int8}
            fields = {name: xp.empty(count, dtypes.get(name, float)) for name in (*LinearFit._scanned_fields, _NORM)}
            fields["coef"][...] = np.nan
        else:
            fields = self.scan.fit(y, len(numbers), columns_at, self.missing, pairs)
            fields = {name: values.ravel() for name, values in fields.items()}
        self._refit(chunk, y, numbers, pairs, fields)
        return fields

    def _of_all_pairs(self, chunk: Rows) -> dict[str, Array]:
        backend, matrix = self.backend, self.matrices.y
        y = backend.put(chunk.y) if matrix is None else rows_of_matrix(backend, matrix, chunk.y_row.ravel())
        return self._fields(chunk, y.reshape(chunk.batch[0], chunk.n), to_host(chunk.column_row)[:, 0])

    def _of_chosen_pairs(self, chunk: Rows) -> dict[str, Array]:
        """Each trait is fitted on the covariates once, and each column once for a block of traits."""
        backend, columns, fields = self.backend, to_host(chunk.column_row)[:, 0], {}
        order, traits = stable_order(to_host(chunk.y_row)[:, 0])
        starts = np.flatnonzero(np.diff(traits, prepend=-1))[:: _traits_at_a_time(backend, chunk.n)]
        for start, stop in pairwise([*starts, len(order)]):
            at = order[start:stop]
            own_traits, own_columns = np.unique_inverse(traits[start:stop]), np.unique_inverse(columns[at])
            y = rows_of_matrix(backend, self.matrices.y, own_traits.values)
            pairs, places = (own_traits.inverse_indices, own_columns.inverse_indices), backend.put(at)
            for name, values in self._fields(chunk, y, own_columns.values, pairs).items():
                if name not in fields:
                    fields[name] = backend.xp.empty(chunk.count, values.dtype)
                fields[name][places] = values
        return fields

    def __call__(self, chunk: Rows) -> Outcome:
        fields = self._of_chosen_pairs(chunk) if len(chunk.batch) == 1 else self._of_all_pairs(chunk)
        fields |= {name: fields[name][:, None] for name in ("coef", "stderr", "aliased")}
        facts = self.plan.facts | {"_covariates": chunk.p - 1}
        fit = LinearFit.assemble(Outcome(fields, {}, True), (chunk.count,), 1, self.backend.name, (*fields,), **facts)
        kept = fit._kept_arrays(self.plan.options.keep or ())
        return Outcome(kept | {_NORM: fields[_NORM]}, {}, bool(fields["status"].any()))


def by_products(plan: Plan[LinearFit], options: LinearOptions) -> Plan[LinearFit]:
    """A plan with the results of `plan`, for which `takes_products` holds."""

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        return _Fitter(plan, options, backend, rows)

    return replace(plan, prepare=prepare, chunk_size=_chunk_size, is_final=True)

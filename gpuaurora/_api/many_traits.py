"""Plans a least-squares scan of many traits that keeps only the scanned term, so that matrix products do the work."""

from dataclasses import replace
from typing import cast

import numpy as np

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Deferred, Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import rows_of_matrix
from gpuaurora._device.host import to_host
from gpuaurora._execution.chunk_size import ChunkSize
from gpuaurora._execution.plan import FitChunk, Plan
from gpuaurora._execution.run import run
from gpuaurora._layouts.scan import Scan
from gpuaurora._least_squares.fit import LinearOptions
from gpuaurora._least_squares.traits import TraitScan
from gpuaurora._results.linear import LinearFit
from gpuaurora._types import Array

_FEWEST_TRAITS = 4  # that repay a float64 copy of the columns. Chosen by timing on the CPU
_MOST_PAIRS = 2**24  # in a batch chunk, whose results are copied into those of the call
_MANY_COLUMNS = 128  # from which a trait is refitted by a scan of its own, and not pair by pair
_NORM = "response norm"  # which the fit holds beside its fields, for `lr_test`
_FIELDS = {*LinearFit._scanned_fields, "statistic", "pvalue", "log10_pvalue", "df_resid", "dispersion"}


def takes_products(plan: Plan[LinearFit], options: LinearOptions) -> bool:
    over, rows = plan.over, plan.rows
    if not isinstance(over, Scan) or not over.last_term_only or over._pairs is not None:
        return False
    shares_weights = rows.weights is None or rows.weights.ndim == 1
    has_pairs = rows.count >= _FEWEST_TRAITS and rows.n > 0 and over._columns.shape[0] > 0
    return has_pairs and options.is_plain and shares_weights and _FIELDS.issuperset(plan.options.keep or ())


def _chunk_size(backend: Backend, rows: Rows) -> ChunkSize:
    """Whole traits if their results fit, and so few that their residuals do."""
    traits = max(8 * backend.scratch_size // rows.n, 32)
    return ChunkSize(8, min(traits * rows.batch[-1], _MOST_PAIRS))


def _refit(plan: Plan[LinearFit], backend: Backend, chunk: Rows, y: Array, fields: dict[str, Array]) -> None:
    """Fit the pairs whose `coef` is NaN by the ordinary `plan`, and write their results into `fields`."""
    xp, scan = backend.xp, cast(Scan, plan.over)
    left = xp.isnan(fields["coef"])
    if not left.any():
        return
    left, numbers = backend.get(left), to_host(chunk.column_row)[:, 0]
    options = plan.options._replace(
        keep=LinearFit._scanned_fields, on_status="ignore", device=backend.name, progress=False
    )
    covariates = Rows(
        backend.put(chunk.X), y, None if chunk.weights is None else backend.put(chunk.weights), (len(y),), chunk.omit
    )

    def fit_pairs(rows: Rows, traits: Array, columns: Array, places: tuple[Array, Array]) -> None:
        fit = run(replace(plan, rows=rows, over=scan._of_pairs(traits, numbers[columns]), options=options))
        at = tuple(map(backend.put, places))
        for name, values in fields.items():
            values[at] = backend.put(fit._stored[name]).ravel()

    for trait in np.flatnonzero(left.sum(axis=1) >= _MANY_COLUMNS).tolist():
        columns = np.flatnonzero(left[trait])
        fit_pairs(replace(covariates, y=y[trait], batch=()), 0 * columns, columns, (0 * columns + trait, columns))
        left[trait] = False
    traits, columns = np.divmod(np.flatnonzero(left), left.shape[1])
    if len(traits):
        fit_pairs(covariates, traits, columns, (traits, columns))


def by_products(plan: Plan[LinearFit], options: LinearOptions) -> Plan[LinearFit]:
    """A plan with the results of `plan`, for which `takes_products` holds."""
    keep = plan.options.keep or ()

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        xp, scan, matrices = backend.xp, TraitScan.of(backend, rows, options), cast(Deferred, rows.deferred)

        def fit_chunk(chunk: Rows) -> Outcome:
            traits, count = chunk.batch
            y = chunk.y if matrices.y is None else rows_of_matrix(backend, matrices.y, chunk.y_row.ravel())
            y, first = backend.put(y).reshape(traits, rows.n), int(chunk.column_row[0, 0])

            def columns_at(at: slice) -> Array:
                return rows_of_matrix(backend, matrices.column, slice(first + at.start, first + at.stop))

            if scan is None:
                dtypes = {"aliased": bool, "nobs": np.int64, "rank": np.int64, "status": np.int8}
                fields = {
                    name: xp.empty(chunk.batch, dtypes.get(name, float)) for name in (*LinearFit._scanned_fields, _NORM)
                }
                fields["coef"][...] = np.nan
            else:
                fields = scan.fit(y, count, columns_at, rows.missing)
            _refit(plan, backend, chunk, y, fields)
            per_term = "coef", "stderr", "aliased"
            flat = {name: values.reshape((-1, 1) if name in per_term else -1) for name, values in fields.items()}
            facts = plan.facts | {"_covariates": rows.p - 1}
            fit = LinearFit.assemble(Outcome(flat, {}, True), (chunk.count,), 1, backend.name, tuple(flat), **facts)
            return Outcome(fit._kept_arrays(keep) | {_NORM: flat[_NORM]}, {}, bool(flat["status"].any()))

        return fit_chunk

    return replace(plan, prepare=prepare, chunk_size=_chunk_size, is_final=True)

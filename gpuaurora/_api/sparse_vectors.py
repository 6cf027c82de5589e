"""Plans least squares of sparse responses, or a scan of sparse columns, that reads only the stored entries."""

import math
from dataclasses import replace

from gpuaurora._batch.arguments import is_sparse
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.deferred import own_matrix
from gpuaurora._execution.chunk_size import ChunkSize
from gpuaurora._execution.plan import Plan
from gpuaurora._layouts.scan import Scan
from gpuaurora._least_squares.fit import LinearOptions
from gpuaurora._results.linear import LinearFit


def takes_entries(plan: Plan[LinearFit], options: LinearOptions) -> bool:
    """Whether the models differ only in a sparse vector, and nothing but their first pass reads it."""
    over, rows = plan.over, plan.rows
    if isinstance(over, Scan):
        one_trait = rows.count == 1 and rows.deferred is None and rows.weights is None and over._pairs is None
        differ_sparsely = one_trait and is_sparse(over._columns) and math.isnan(over._missing)
    else:
        differ_sparsely = plan.shares_design and rows.deferred is not None
    return differ_sparsely and options.is_plain and plan.options.nan_policy == "propagate" and plan.entries() > 0


def _chunk_size(backend: Backend, rows: Rows) -> ChunkSize:
    """A model needs room for its results, and for a copy of its entries."""
    matrix, width = own_matrix(rows), rows.p + 2
    doubles = (8 * width if rows.column is None else 2 * width**2) + 2 * matrix.nnz // matrix.shape[0]
    return ChunkSize(doubles, max(4 * backend.scratch_size // doubles, 1))


def by_entries(plan: Plan[LinearFit]) -> Plan[LinearFit]:
    """A plan with the results of `plan`, for which `takes_entries` holds."""
    return replace(plan, chunk_size=_chunk_size, takes_deferred=True)

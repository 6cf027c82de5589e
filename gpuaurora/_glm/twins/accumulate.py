"""One pass of IRLS over the rows, which accumulates X'WX, the score and the phase's totals."""

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._glm.phases import passes
from gpuaurora._glm.state import IrlsState, Observation, Phase, Scheme, irls_schemas
from gpuaurora._least_squares.records import Solution, inverse_factor, packed_places, schemas
from gpuaurora._least_squares.twins.refine import linear_predictor
from gpuaurora._least_squares.twins.tiles import tiles
from gpuaurora._linalg.twins.compensated import add, total, two_product
from gpuaurora._types import Array


def _combined(X: Array, coef: Array) -> Array:
    return (coef[:, None] @ X)[:, 0]


def accumulate_segments(rows: Rows, solution: Solution, scheme: Scheme, phase: Phase) -> Array:
    p, numbers = solution.coef.shape[1], rows.numbers(np)
    V, schema, places, upper = (
        irls_schemas(p).iterate,
        irls_schemas(p).accumulator,
        packed_places(p + 2),
        np.triu_indices(p),
    )
    accumulators, scores = np.zeros((rows.count, schema.size)), places[p, :p]
    for at, tile in tiles(rows):
        iterate, factor, sums = solution.estimate[numbers[at]], solution.factor[numbers[at]], accumulators[at]
        X = in_basis = tile.columns[:, -1:] if scheme.intercept_only else tile.columns[:, :p]
        row = Observation(tile.y, tile.weights, tile.offset, *np.zeros(4))
        if scheme.preconditioned or scheme.firth:
            whitened = inverse_factor(np, factor, p).mT @ X
            row = row._replace(eta_variance=(whitened * whitened).sum(axis=1))
            in_basis = whitened if scheme.preconditioned else X
        if phase == Phase.START:
            row = row._replace(linear=(0 * X).sum(axis=1))
        elif not scheme.preconditioned:
            row = row._replace(linear=_combined(X, iterate[:, V.point]))
        else:
            row = row._replace(
                linear=linear_predictor(X, (iterate[:, V.point], iterate[:, V.point_low]))[0],
                change=_combined(X, iterate[:, V.step]),
                eta_bound=_combined(abs(X), factor[:, schemas(p).factor.unscaled_stderr]),
            )
        model, live = IrlsState._make(iterate[:, irls_schemas(p).state].T[..., None]), tile.weights != 0
        terms = passes(scheme)[phase].row(scheme, row, model)
        weight, score, *shares = (np.where(live, value, 0.0) for value in terms)

        sums[:, places[upper]] += ((in_basis * weight[:, None]) @ in_basis.mT)[:, *upper]
        if phase == Phase.START:
            sums[:, places[p + 1, :p]] += np.vecdot(in_basis, weight[:, None])
        summed = total(two_product(X, score[:, None])) if scheme.preconditioned else (np.vecdot(X, score[:, None]), 0.0)
        sums[:, scores], sums[:, schema.low] = add((sums[:, scores], sums[:, schema.low]), summed)
        for k, share in enumerate(shares, schema.totals.start + 2):
            sums[:, k] += share.sum(axis=1)
    return accumulators[:, None]

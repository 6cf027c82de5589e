"""The public call for formulas and frames."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpuaurora import families, links
from gpuaurora._interop.boundary import any_library


@any_library
def fit(
    formula: str,
    data: Any,
    *,
    response: Any = None,
    by: str | Sequence[str] | None = None,
    order_by: str | Sequence[str] | None = None,
    cluster: str | None = None,
    family: str | families.Family | None = None,
    link: str | links.Link | None = None,
    theta: Any = None,
    weights: Any = None,
    offset: Any = None,
    context: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Fit a formula to a frame: one model, or one for each group, each row's window, or each row of a table.

    Parameters
    ----------
    formula : str
        Such as ``"y ~ x + C(arm)"``, in formulaic's grammar. It is run as code, so it must come from a trusted source.
    data : pandas or Polars frame, or Arrow table
        A row with a missing value in any column that the call names is dropped.
    response : (B, len(data)) table, array or sparse matrix, optional
        One model for each of its rows, such as a gene's counts. The formula is then ``"~ terms"``. A table's columns
        are matched to the index of `data`, or to the column of `data` that has their names. Its own index, or else its
        first column of text, names the models.
    by : column name, or a list of them, optional
        One model for each key, in sorted order or that of its categories. Every group gets the same columns.
    order_by : column name, or a list of them, optional
        The order in time within each `by`, for windows, ``cov_type="HAC"`` and ``errors="ar1"``. In windows, ties keep
        the order of the rows; the other two refuse them.
    cluster : column name, optional
        The clusters of ``cov_type="cluster"``.
    family, link : str or object, optional
        As in `glm`. With neither, the fit is by least squares.
    theta : number, array or "pooled", optional
        Fixes the theta of ``family="negative_binomial"``. With `response`, ``"pooled"`` takes that of `pooled_theta`
        for this design, and makes ``"estimate"`` the default `dispersion`, so that the fit is ready for `moderate`.
    weights, offset : column name, optional
        As in `glm`. Least squares fits the response less the offset. With `response` each may also be a vector with an
        entry for each row of `data`, or a table like `response`.
    context : mapping, optional
        Functions and constants that the formula uses, by name.
    **options
        Those of `lstsq` or `glm`, such as `over` and `cov_type`. `nan_policy` defaults to ``"omit"``.

    Returns
    -------
    LinearFit or GLMFit
        Its terms are in `names`. `predict`, `residuals` and `leverage` take a frame, and `to_frame` gives one of the
        same library as `data`.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> import pandas as pd
    >>> data = pd.DataFrame({"site": list("abab"), "x": [0, 0, 1, 1], "y": [1, 4, 3, 3]})
    >>> fit = ga.fit("y ~ x", data, by="site")
    >>> fit.names, fit.groups.tolist(), fit.coef.tolist()
    (['Intercept', 'x'], ['a', 'b'], [[1.0, 2.0], [4.0, -1.0]])
    """
    try:
        from gpuaurora._formula.model import fit_frame
    except ImportError as error:
        raise ImportError(
            f'ga.fit needs the extra "frames" ({error}): pip install ".[frames]" in a checkout'
        ) from error

    options.setdefault("nan_policy", "omit")
    if family is not None or link is not None:
        options |= {"family": "gaussian" if family is None else family, "link": link}
    roles = {"by": by, "order_by": order_by, "cluster": cluster, "weights": weights, "offset": offset}
    return fit_frame(formula, data, response, roles, context or {}, options | {"theta": theta})

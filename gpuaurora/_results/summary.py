"""Fits as text, and as HTML for a notebook."""

import html
import math
from typing import Any

import numpy as np

from gpuaurora._status import Status
from gpuaurora._types import Array

_STARS = ((0.001, "***"), (0.01, "**"), (0.05, "*"), (0.1, "."))

TextTable = list[list[str]]  # the heading comes first
SummaryParts = list[str | TextTable]  # lines and tables


def _number(value: float) -> str:
    return "NA" if math.isnan(value) else f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e10 else f"{value:.5g}"


def _table(rows: TextTable) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    ]  # fmt: skip


def count_models(shape: tuple[int, ...]) -> str:
    return f"{' x '.join(f'{size:,}' for size in shape)} models" if shape else "1 model"


def count_statuses(fit: Any) -> str:
    counts = np.bincount(fit._on_host("status").ravel(), minlength=len(Status))
    if not fit.shape:
        return Status(int(counts.argmax())).name
    return ", ".join(f"{counts[code]:,} {code.name}" for code in Status if counts[code]) or "empty"


def _measure_names(fit: Any) -> dict[str, str]:
    """The fields that are shown for each model, with their labels."""
    labels = {name: name for name in fit._shown_measures if fit._has(name)}
    if "r2" in labels:
        uncentred = fit._on_host("_uncentred")[np.isfinite(fit._on_host("r2"))]
        if uncentred.any():
            labels["r2"] = "r2 (uncentred)" if uncentred.all() else f"r2 (uncentred in {uncentred.sum():,})"
    return labels


def _one_model(fit: Any, terms: list[str]) -> SummaryParts:
    letter = "z" if fit._normal_tests else "t"
    titles = {"coef": "Estimate", "stderr": "Std. Error", "statistic": f"{letter} value", "pvalue": f"Pr(>|{letter}|)"}
    columns = {name: fit._on_host(name) for name in titles if fit._has(name)}
    aliased = fit._on_host("aliased") if fit._has("aliased") else np.zeros(len(terms), bool)
    notes = np.where(fit._on_host("_inestimable"), "(not estimable)", np.where(aliased, "(aliased)", "")).tolist()
    if fit._has("at_bound"):
        notes = np.where(fit._on_host("at_bound"), "(at a bound)", np.array(notes)).tolist()
    rows = [["", *(titles[name] for name in columns), ""]]
    for j, term in enumerate(terms):
        pvalue = columns["pvalue"][j] if "pvalue" in columns else math.nan
        mark = notes[j] or next((stars for level, stars in _STARS if pvalue < level), "")
        rows.append([term, *(_number(values[j]) for values in columns.values()), ""])
        rows[-1][-1] = mark.ljust(max(3, *map(len, notes)))
    lines: SummaryParts = ["Coefficients:", rows, "---", "Signif. codes: '***' 0.001, '**' 0.01, '*' 0.05, '.' 0.1", ""]
    if fit._has("dispersion") and fit._has("df_resid") and fit._has("rss") and "rss" in fit._measures:
        sigma, df = math.sqrt(fit._on_host("dispersion")), float(fit._on_host("_df_dispersion"))
        lines.append(f"Residual standard error: {_number(sigma)} on {_number(df)} degrees of freedom")
    shown = _measure_names(fit).items()
    return [*lines, ", ".join(f"{label} {_number(float(fit._on_host(name)))}" for name, label in shown)]


def _quantiles(values: Array) -> list[str]:
    """The count and the five-number summary of the finite values, as text."""
    known = values[np.isfinite(values)]
    quartiles = np.quantile(known, (0, 0.25, 0.5, 0.75, 1)) if known.size else np.full(5, np.nan)
    return [f"{known.size:,}", *map(_number, quartiles)]


def _digest(fit: Any, terms: list[str]) -> SummaryParts:
    """The summary of a batch: quartiles over the OK and RANK_DEFICIENT models, without aliased coefficients."""
    solved = fit._on_host("status").ravel() <= Status.RANK_DEFICIENT

    def of_solved(name: str, *inner: int) -> Array:
        return fit._on_host(name).reshape(len(solved), *inner)[solved]

    p = len(terms)
    lines: SummaryParts = []
    heading = ["Models", "Min", "1Q", "Median", "3Q", "Max"]
    if fit._has("coef"):
        coef = np.where(of_solved("aliased", p) if fit._has("aliased") else False, np.nan, of_solved("coef", p))
        rows = [["Coefficients", *heading], *([term, *_quantiles(coef[:, j])] for j, term in enumerate(terms))]
        if fit._has("pvalue"):
            counts = (f"{count:,}" for count in (of_solved("pvalue", p) < 0.05).sum(axis=0))
            rows = [[*row, cell] for row, cell in zip(rows, ["p < 0.05", *counts], strict=True)]
        lines += [rows, ""]
    rows = [[label, *_quantiles(of_solved(name))] for name, label in _measure_names(fit).items()]
    return [*lines, [["Fits", *heading], *rows]] if rows else lines


def _parts(fit: Any, terms: list[str]) -> SummaryParts:
    size = f"{math.prod(fit.shape):,} models" if fit.shape else "1 model"
    errors = "" if fit.cov_type == "nonrobust" else f", {fit.cov_type} standard errors"
    errors += ", AR(1) errors" * (fit.errors == "ar1") + ", moderated" * fit._moderated
    head = [
        f"{fit._title}: {size}, {len(terms) + fit._covariates} {fit._terms_are}{errors}, on {fit.device}",
        *([f"Formula: {fit._caption}"] if fit._caption else []),
        f"Status: {count_statuses(fit)}",
        "",
    ]
    with np.errstate(invalid="ignore"):
        return [*head, *(_digest(fit, terms) if fit.shape else _one_model(fit, terms))]


def as_text(fit: Any, terms: list[str]) -> str:
    return "\n".join(part if isinstance(part, str) else "\n".join(_table(part)) for part in _parts(fit, terms)).rstrip()


def _html_row(cells: list[str], tag: str) -> str:
    name, *rest = map(html.escape, cells)
    return f'<tr><th style="text-align: left">{name}</th>{"".join(f"<{tag}>{cell}</{tag}>" for cell in rest)}</tr>'


def as_html(fit: Any, terms: list[str]) -> str:
    parts = []
    for part in _parts(fit, terms):
        if not isinstance(part, str):
            body = "".join(_html_row(row, "td") for row in part[1:])
            parts.append(f"<table><thead>{_html_row(part[0], 'th')}</thead><tbody>{body}</tbody></table>")
        elif part.strip("-"):
            parts.append(f"<div>{html.escape(part)}</div>")
    return "\n".join(parts)

"""The stored studies of tests/data/genes, and the recipe's GLM."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

import gpuaurora as ga


def load(name):
    with np.load(Path(__file__).parents[1] / "data" / "genes" / f"{name}.npz") as stored:
        return SimpleNamespace(**stored)


def linear(study, put=np.asarray, **options):
    return ga.lstsq(put(study.X), put(study.y), nan_policy="omit", on_status="ignore", **options)


def quasi(X, counts, offset, theta, **options):
    family = ga.families.NegativeBinomial(theta)
    return ga.glm(X, counts, family, offset=offset, dispersion="estimate", on_status="ignore", **options)


def few_counts(genes=60):
    study = load("edger_3")
    return study.X, study.counts[:genes].astype(float), study.offset


def without_estimates():
    """Counts of 3 v 3 samples: none, one, none in an arm, a negative one, and a gap."""
    return np.array([[0] * 6, [0, 1, 0, 0, 0, 0], [0, 0, 0, 90, 70, 99], [5, -1, 5, 5, 5, 5], [9, np.nan, 3, 4, 8, 6]])

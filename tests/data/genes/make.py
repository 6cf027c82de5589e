"""Simulates the data in this folder, and stores R's answers with them: python -m tests.data.genes.make"""

import subprocess
import tempfile
from pathlib import Path

import numpy as np

from bench.catalogue.genes import simulate

HERE = Path(__file__).parent


def store(name, tables, **beside):
    with tempfile.TemporaryDirectory() as folder:
        for table, values in tables.items():
            np.savetxt(Path(folder, table), values, "%.17g")
        subprocess.run(["Rscript", HERE / "answers.R"], cwd=folder, check=True)
        answer = np.genfromtxt(Path(folder, "answer"), names=True, missing_values="NA")
    dtype = np.float32 if "counts" in tables else float
    answers = {column: answer[column].astype(dtype) for column in answer.dtype.names}
    np.savez_compressed(HERE / name, **tables, **beside, **answers)


def expression(rng, genes, prior_df, gaps):
    """Log intensities of 4 v 4 samples in two batches. Their variance falls as their level rises."""
    X = np.column_stack([np.ones(8), np.arange(8) % 2, np.arange(8) // 4])
    level = rng.uniform(4, 12, genes)
    variance = (0.05 + 8 / level**2) * prior_df / rng.chisquare(prior_df, genes)
    effect = (rng.random(genes) < 0.3) * rng.normal(0, 2, genes)
    y = level[:, None] + np.outer(effect, X[:, 2]) + np.sqrt(variance)[:, None] * rng.normal(size=(genes, 8))
    if gaps:
        y[:, 3:][rng.random((genes, 5)) < [0.3, 0, 0.3, 0.3, 0.3]] = np.nan
        y[0, 1:] = y[1] = np.nan  # one value, and none
        y[0, [1, 4]] = 7, 9  # three, and so no residual
        y[2] = 8  # an exact fit
    return {"X": X, "y": y.round(3), "trend": level.round(2)}


def main():
    store("limma_300", expression(np.random.default_rng(1), 300, 5, gaps=True))
    store("limma_8", expression(np.random.default_rng(2), 8, 4, gaps=False))
    store("limma_5", expression(np.random.default_rng(5), 5, 1e6, gaps=False))
    for per_arm in (3, 6, 12):
        study = simulate(np.random.default_rng(per_arm), 2000, per_arm)
        tables = {"X": study.X, "counts": study.counts, "offset": study.offset}
        store(f"edger_{per_arm}", tables, true=study.effect != 0)


if __name__ == "__main__":
    main()

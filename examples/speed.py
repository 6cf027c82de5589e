"""Time a large batch of regressions on this machine, against a NumPy loop over the same models.

Uses the GPU if there is a usable one, else the CPU. `python -m bench` compares with other GPU libraries.
"""

import statistics
import time

import numpy as np

import gpuaurora as ga

ROWS, COLUMNS = 64, 8
LOOPED = 5_000  # the loop takes the same time for every model, so a part of the batch is enough


def main():
    device = next((name for name in ga.devices() if name.startswith("cuda")), "cpu")
    if device == "cpu":
        xp, to_host, wait, models = np, np.asarray, lambda: None, 50_000
    else:
        import cupy as xp

        to_host, wait, models = xp.asnumpy, xp.cuda.Device().synchronize, 200_000

    rng = xp.random.default_rng(0)
    X = rng.standard_normal((models, ROWS, COLUMNS))
    y = 2 * X[..., 0] + rng.standard_normal((models, ROWS))
    print(f"{models:,} regressions of {ROWS} rows and {COLUMNS} columns, on {device}", flush=True)

    times = []
    for _ in range(4):
        wait()
        start = time.perf_counter()
        fit = ga.lstsq(X, y, device=device)
        coef, _stderr = fit.coef, fit.stderr
        wait()
        times.append(time.perf_counter() - start)
    ours = statistics.median(times[1:])  # on a GPU, the first call compiles the kernels

    pairs = zip(to_host(X[:LOOPED]), to_host(y[:LOOPED]), strict=True)
    start = time.perf_counter()
    looped = [np.linalg.lstsq(design, response)[0] for design, response in pairs]
    loop = (time.perf_counter() - start) * models / LOOPED

    np.testing.assert_allclose(to_host(coef[:LOOPED]), looped, rtol=0, atol=1e-12, equal_nan=False)
    print(f"  gpuaurora   {ours * 1e3:9,.1f} ms   with standard errors (the first call took {times[0]:.2f} s)")
    print(f"  NumPy loop  {loop * 1e3:9,.1f} ms   coefficients only (scaled from {LOOPED:,} models)")
    print(f"{loop / ours:,.1f} times the loop's speed: {models / ours:,.0f} models a second. The answers agree.")


if __name__ == "__main__":
    main()

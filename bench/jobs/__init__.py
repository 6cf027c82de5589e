"""Every job, in the order of the table."""

from bench.jobs import cpu, dask, frames, glm, latency, layouts, lstsq, minimise, options, qr, splines, streaming

JOBS = [
    *lstsq.JOBS,
    *options.JOBS,
    *qr.JOBS,
    *latency.JOBS,
    *streaming.JOBS,
    *layouts.JOBS,
    *glm.JOBS,
    *cpu.JOBS,
    *dask.JOBS,
    *frames.JOBS,
    *splines.JOBS,
    *minimise.JOBS,
]

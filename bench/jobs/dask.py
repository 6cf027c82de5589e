"""Dask arrays, without a GPU: a batch on worker processes, and one tall model on threads."""

import weakref

import gpuaurora as ga
from bench import data, reference
from bench.case import Case, Job, Ours, Peer

ONE_WORKER, QR, NORMAL = "one worker", "QR", "normal equations"
BLOCKS = 16


class Cluster:
    """Worker processes of one thread each, which end with the job that holds them."""

    def __init__(self, workers):
        from distributed import Client, LocalCluster

        private = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
        cluster = LocalCluster(n_workers=workers, threads_per_worker=1, **private)
        self.client = Client(cluster, set_as_default=False)
        weakref.finalize(self, _close, self.client, cluster)

    def holding(self, arrays):
        """This cluster, and the arrays in its workers' memory."""
        from distributed import wait

        held = self.client.persist(arrays)
        with self.client.as_current():
            wait(held)
        return self, *held


def _close(client, cluster):
    client.close()
    cluster.close()


def workers(shape):
    import dask.array as da

    from bench.peers.with_dask import on_cluster

    rng = da.random.default_rng(0)
    both = rng.standard_normal((*shape[:2], shape[2] + 1), chunks=(-(-shape[0] // BLOCKS), -1, -1))
    # As two views of one array, each block of X is on the same worker as its y.
    one, two = (
        (cluster, held[..., 1:], held[..., 0]) for cluster, held in (Cluster(k).holding([both]) for k in (1, 2))
    )

    def answer(model):
        values = two[1][model].compute(scheduler=two[0].client), two[2][model].compute(scheduler=two[0].client)
        return reference.least_squares(*values)

    ours = Ours(lambda: on_cluster(*two), {ONE_WORKER: 1.5})
    peers = [Peer("ours on one worker", ONE_WORKER, "with_dask.on_cluster", one)]
    note = (
        f"{BLOCKS} blocks held by the workers; the times include gathering coef and stderr; threads are the client's."
    )
    return Case(shape[0], answer, [ours], peers, note=note)


def tall(shape):
    import dask.array as da

    X, y = data.gaussian(shape, data.generator(gpu=False))
    rows = -(-shape[1] // BLOCKS)
    lazy = da.from_array(X[0], (rows, -1), name=False), da.from_array(y[0], rows, name=False)

    def call():
        fit = ga.lstsq(*lazy, device="cpu")
        return fit.coef[None], fit.stderr[None]

    peers = [
        Peer("dask.array.linalg.lstsq", QR, "with_dask.lstsq", lazy),
        Peer("dask.array.linalg.tsqr of X and y", QR, "with_dask.tsqr", lazy),
        Peer("X.T @ X in Dask", NORMAL, "with_dask.normal", lazy),
    ]
    ours = Ours(call, {QR: 2, NORMAL: None})
    return Case(
        1, reference.each_model(X, y), [ours], peers, note=f"{BLOCKS} blocks of rows, on the threaded scheduler."
    )


JOBS = [
    Job.sized("CPU Dask, two workers", workers, (200_000, 64, 8), gpu=False),
    Job.sized("CPU Dask, row chunks", tall, (1, 4_000_000, 8), gpu=False),
    Job.sized("CPU Dask, row chunks", tall, (1, 1_000_000, 32), gpu=False),
]

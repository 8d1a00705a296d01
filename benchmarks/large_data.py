"""Lazily generated rows and a small cluster, for the benchmarks of data larger than memory."""

from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

import rkhs_fast as rf

from .inputs import require, size
from .measure import Race

FEATURES, CHUNK = 8, 250_000  # 16 MB, in the range that the manual advises
FEW, MANY = size((2_000_000, 20_000_000), (1000, 10_000))
#: The units of the fit on generated rows, and of the fit on the cluster.
UNITS, CLUSTER_UNITS = size((128, 512), (4, 8))


def generated(m):
    """Dask arrays X and y of at least two chunks, which are made again in every pass."""
    require("dask")
    import dask.array as da

    rng, height = da.random.default_rng(0), min(CHUNK, m // 2)
    X = rng.standard_normal((m, FEATURES), chunks=(height, FEATURES))
    noise = rng.standard_normal(m, chunks=height)
    return X, np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2 + noise / 10


def fit(X, y, n_units=UNITS, *, choose=False):
    """With fixed centres, which are given unless the fit is to `choose` them."""
    centers = "auto" if choose else np.random.default_rng(1).normal(size=(n_units, FEATURES))
    kernel = rf.Gaussian(2.0)
    return rf.fit_units(
        X, y, kernel, reg=1e-6, n_units=n_units, centers=centers, move_centers=False
    )


@contextmanager
def two_workers():
    """A client of two single-threaded worker processes, which only this machine can reach."""
    require("distributed")
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            processes=True,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


class Contest(NamedTuple):
    """Seconds for the same fit, and the largest difference between its predictions."""

    threads: float  # two of them, on NumPy arrays
    persisted: float  # two workers that hold their chunks
    generated: float  # two workers that also make the chunks in every pass
    difference: float


def cluster_against_threads():
    lazy = generated(FEW)
    X, y = (a.compute() for a in lazy)
    with two_workers() as client, rf.config_context(n_threads=2):
        # Under the same names, the cluster would serve the lazy arrays from the persisted ones.
        held = client.persist([a.map_blocks(np.copy) for a in lazy])
        race = Race(*(lambda data=data: fit(*data, CLUSTER_UNITS) for data in ((X, y), held, lazy)))
        seconds = race.seconds()
    predictions = [model.predict(X[:1000]) for model in race.results]
    return Contest(*seconds, float(np.ptp(predictions, axis=0).max()))

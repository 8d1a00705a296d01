"""asv: fits on Dask arrays. `large_run.py` compares the same fits with their targets."""

from .inputs import size
from .large_data import FEW, MANY, cluster_against_threads, fit, generated


class Generated:
    """Rows that are made a chunk at a time, on Dask's local threads."""

    param_names, params = ["rows"], size([FEW, MANY], [FEW])
    timeout, rounds, number, repeat, warmup_time = 900, 1, 1, (1, 3, 60.0), 0

    def setup(self, m):
        self.data = generated(m)

    def time_fit(self, m):
        fit(*self.data)

    def peakmem_fit(self, m):
        fit(*self.data)


class Cluster:
    timeout, unit = 900, "rate of two workers / two threads"

    def setup(self):
        generated(FEW)  # skips the benchmark if Dask is missing

    def track_rate(self):
        contest = cluster_against_threads()
        return contest.threads / contest.persisted

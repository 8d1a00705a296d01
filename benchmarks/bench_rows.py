"""asv: our side of each row of `peers.py`, with its time, its peak memory and its accuracy."""

from functools import cache

from .rows import GROUPS, ROWS


def _tracked(rows):
    return [name for name, row in rows.items() if not (row.needs or row.long)]


def _scored(unit):
    return [name for name in _tracked(ROWS) if ROWS[name].unit == unit]


@cache  # asv calls `setup` again before every sample
def _prepared(name):
    ROWS[name].setup()
    return ROWS[name]


class _Rows:
    param_names, timeout = ["row"], 900

    def setup(self, name):
        self.row = _prepared(name)


class _Cost(_Rows):
    rounds, min_run_count, repeat = 1, 1, (1, 20, 3.0)

    def time_call(self, name):
        for _ in range(self.row.calls):
            self.row.ours()

    def peakmem_call(self, name):
        self.row.ours()


class Core(_Cost):
    params = _tracked(GROUPS["core"])


class Nested(_Cost):
    params = _tracked(GROUPS["nested"])


class Exact(_Cost):
    params = _tracked(GROUPS["exact"])


class Processes(_Cost):
    params = _tracked(GROUPS["gp"])


class Units(_Cost):
    params = _tracked(GROUPS["units"])


class Local(_Cost):
    params = _tracked(GROUPS["local"])


class Learned(_Cost):
    params = _tracked(GROUPS["learned"])


class Losses(_Cost):
    params = _tracked(GROUPS["losses"])


class Guarantees(_Cost):
    params = _tracked(GROUPS["guarantees"])


class Backend(_Cost):
    params = _tracked(GROUPS["backend"])


class Overhead(_Cost):
    """The time is that of 1000 calls."""

    params = _tracked(GROUPS["overhead"])


class Estimators(_Cost):
    params = _tracked(GROUPS["estimators"])


class _Score(_Rows):
    def track_score(self, name):
        return self.row.score(self.row.ours())


class Rmse(_Score):
    params = _scored(unit := "test RMSE")


class Accuracy(_Score):
    params = _scored(unit := "accuracy")


class LogLoss(_Score):
    params = _scored(unit := "log loss")


class Tightness(_Score):
    params = _scored(unit := "certified / true excess")


class Size(_Score):
    params = _scored(unit := "units")

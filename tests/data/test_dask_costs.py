"""The graph of a pass, against the formulas in docs/large-data.md."""

import math
import pickle
import weakref
from pathlib import Path

import cloudpickle
import dask
import dask.array as da
import numpy as np
import pytest
from dask.callbacks import Callback

import rkhs_fast as rf

KERNEL = rf.Gaussian(3.0)
N, D, K = 100, 20, 12
CENTERS = np.random.default_rng(0).normal(size=(N, D))
OVERHEAD = 4000


def tasks(c):
    return c if c == 1 else c + tasks(math.ceil(c / 4))


def sizes(n, d, k):
    """The bytes of the arguments and of a result."""
    return {
        "Normal equations": (8 * n * d, 8 * (n + 1) * (n + 1 + k)),
        "E and its gradient in the weights": (8 * n * (d + k), 8 * n * k),
        "The same, and in the centres": (8 * n * (d + k), 8 * n * (d + k)),
    }


class Passes(Callback):
    """For each pass, the bytes of every task and of every result."""

    def __init__(self):
        self.tasks, self.results = [], []

    def _start(self, graph):
        self.tasks.append([len(cloudpickle.dumps(task)) for task in graph.values()])
        self.results.append([])

    def _posttask(self, key, result, *_):
        self.results[-1].append(len(pickle.dumps(result)))


def generated(c, height):
    """y depends on X and on noise, which Dask alone would leave as separate tasks."""
    rng = da.random.default_rng(0)
    X = rng.normal(size=(c * height, D), chunks=(height, D))
    return X, np.sin(X[:, :K]) + rng.normal(size=(c * height, K), chunks=(height, K))


def fit(X, y, **options):
    return rf.fit_units(X, y, KERNEL, reg=1e-3, move_centers=False, **options)


@pytest.mark.parametrize(("c", "height"), [(1, 300), (4, 2000), (5, 100), (18, 30)])
def test_tasks_and_bytes(c, height):
    X, y = generated(c, height)
    E = rf.UnitObjective(X, y, KERNEL, reg=1e-3)
    with Passes() as passes:
        model = fit(X, y, centers=CENTERS)
        E.value_and_grad(model.weights, CENTERS)
    assert [len(graph) for graph in passes.tasks] == [tasks(c)] * 4
    recipe = max(passes.tasks[0])  # validation has no arguments
    measured = zip(passes.tasks[1:], passes.results[1:], sizes(N, D, K).values(), strict=True)
    for sent, returned, (arguments, result) in measured:
        assert sum(size >= arguments for size in sent) == c
        assert arguments <= max(sent) - recipe <= arguments + OVERHEAD
        assert result <= min(returned) <= max(returned) <= result + OVERHEAD


@pytest.mark.parametrize(("weight", "count"), [(None, 5), (np.arange(40_000), 7)], ids=["a", "b"])
def test_the_passes_that_choose_centers(weight, count):
    X = da.random.default_rng(0).normal(size=(40_000, 2), chunks=(20_000, 2))
    with Passes() as passes:
        fit(X, X[:, 0], n_units=3, sample_weight=weight)
    assert len(passes.tasks) == count


def test_a_thread_holds_one_chunk_at_a_time():
    made, most = [], []

    def make(chunk):
        made.append(weakref.ref(copy := chunk.copy()))
        most.append(sum(each() is not None for each in made))
        return copy

    X = generated(20, 30)[0].map_blocks(make, meta=CENTERS)
    with rf.config_context(n_threads=2), dask.config.set(scheduler="threads"):
        fit(X, X[:, 0] + X[:, 1], centers=CENTERS[:5])
    assert len(made) == 3 * 20
    assert max(most) <= 2


def test_the_projection_is_what_passes_over_a_thousand_chunks_would_move():
    n, d, c, kernel = 512, 8, 1000, rf.Gaussian(1.0)
    rng = da.random.default_rng(0)
    X = rng.normal(size=(2 * 600, d), chunks=(600, d))
    centers = np.random.default_rng(0).normal(size=(n, d))
    E = rf.UnitObjective(X, X[:, 0], kernel, reg=1e-3)
    with Passes() as passes:
        rf.fit_units(X, X[:, 0], kernel, reg=1e-3, centers=centers, move_centers=False)
    recipe = max(passes.tasks[0])
    measured = [(passes.tasks[1], passes.results[1])]
    for wrt in [("weights",), ("weights", "centers")]:
        with Passes() as passes:
            E.value_and_grad(np.ones(n), centers, wrt=wrt)
        measured.append((passes.tasks[0], passes.results[0]))
    with Passes() as passes:
        rf.UnitObjective(da.ones((c, 1), chunks=1), np.ones(c), KERNEL, reg=1e-3)
    count = len(passes.results[0])

    page = (Path(__file__).parents[2] / "docs" / "large-data.md").read_text(encoding="utf-8")
    projection = page.partition("### A projection")[2]
    assert f"A pass has {count} tasks" in projection
    units = {"kB": 1e3, "MB": 1e6, "GB": 1e9}
    for (name, formula), (sent, returned) in zip(sizes(n, d, 1).items(), measured, strict=True):
        cells = projection.partition(f"| {name} |")[2].splitlines()[0].strip(" |").split("|")
        arguments, result, moved = (float(x) * units[unit] for x, unit in map(str.split, cells))
        assert (arguments, result) == pytest.approx(formula, rel=0.01)
        found = max(sent) - recipe, max(returned)
        assert found == pytest.approx((arguments, result), rel=0.01, abs=OVERHEAD)
        assert moved == pytest.approx(c * formula[0] + count * formula[1], rel=0.01)

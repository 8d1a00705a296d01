"""Read-only memory maps are read a block at a time, and give the results of arrays."""

import tracemalloc

import numpy as np
import pytest

import rkhs_fast as rf

KERNEL = rf.Gaussian(2.0)
CENTERS = np.random.default_rng(1).normal(size=(4, 4))
WEIGHTS = np.arange(4.0)
MODEL = rf.KernelModel(KERNEL, CENTERS, WEIGHTS)
LONG = 1_500_000


def mapped(path, array):
    np.save(path, array)
    return np.load(path, mmap_mode="r")


def table(folder, m, dtype="f4", order="C"):
    """X, y, signs and weights, some of which are 0."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((m, 4), np.float32)
    y = np.sin(X[:, 0]) + rng.standard_normal(m, np.float32) / 2
    columns = {"X": X, "y": y, "signs": np.where(y > 0, 1, -1), "weight": np.arange(m) % 3}
    return [mapped(folder / f"{k}.npy", a.astype(dtype, order=order)) for k, a in columns.items()]


@pytest.fixture(scope="module")
def long_table(tmp_path_factory):
    return table(tmp_path_factory.mktemp("maps"), LONG)


def fit(X, y, **options):
    usual = {"reg": 1e-3, "centers": CENTERS, "move_centers": False, "intercept": True}
    return rf.fit_units(X, y, KERNEL, **usual | options)


def once(state):
    return True


def objective(X, y, weight):
    return rf.UnitObjective(X, y, KERNEL, reg=0.1, sample_weight=weight)


#: Each takes X, y, signs and weights.
CALLS = {
    "square": lambda X, y, s, w: fit(X, y).weights,
    "weighted": lambda X, y, s, w: fit(X, y, sample_weight=w).weights,
    "auto": lambda X, y, s, w: fit(X, y, reg="auto").weights,
    "chosen": lambda X, y, s, w: fit(X, y, sample_weight=w, centers="auto", n_units=4).weights,
    "logistic": lambda X, y, s, w: fit(X, s, loss="logistic", tol=1e-4).weights,
    "absolute": lambda X, y, s, w: fit(X, y, loss="absolute", callback=once).weights,
    "objective": lambda X, y, s, w: objective(X, y, w).value_and_grad(WEIGHTS, CENTERS).d_centers,
    "minibatch": lambda X, y, s, w: objective(X, y, w).value(WEIGHTS, CENTERS, rows=[7, 5]),
    "path": lambda X, y, s, w: rf.reg_path(X, y, KERNEL, [0.1], centers=CENTERS).loo_error,
    "matvec": lambda X, y, s, w: rf.matvec(KERNEL, X, CENTERS, WEIGHTS),
    "predict": lambda X, y, s, w: MODEL.predict(X),
}


def scratch(call, *arguments):
    """The most bytes allocated at once, beyond the result."""
    tracemalloc.start()
    try:
        with rf.config_context(n_threads=1):
            result = call(*arguments)
        return tracemalloc.get_traced_memory()[1] - np.asarray(result).nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "call",
    [pytest.param(c, marks=pytest.mark.slow) if c in ("auto", "logistic") else c for c in CALLS],
)
def test_nothing_is_stored_for_each_row(call, long_table):
    third = scratch(CALLS[call], *(column[: LONG // 3] for column in long_table))
    whole = scratch(CALLS[call], *long_table)
    # A copy of the smallest column would add four bytes for each row.
    assert whole - third < 2 * (LONG - LONG // 3)
    assert whole < 0.6 * long_table[0].nbytes


def test_moving_centers_need_only_a_sample(long_table):
    def move(X, y, *_):
        return fit(X, y, move_centers=True, learn_scale=True, callback=once).weights

    assert scratch(move, *long_table) < 0.6 * long_table[0].nbytes


def test_the_gauge_sees_a_copy(long_table):
    assert scratch(lambda X, y, *_: np.array(y).sum(), *long_table) >= 4 * LONG


@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f8", "F"), (">f4", "C"), ("i2", "C")])
@pytest.mark.parametrize("call", CALLS)
def test_the_result_is_that_of_arrays(call, dtype, order, tmp_path):
    columns = table(tmp_path, 300, dtype, order)
    expected = CALLS[call](*(np.array(column, np.float64, order="C") for column in columns))
    np.testing.assert_allclose(CALLS[call](*columns), expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("weight", [np.full(300, 2.5), np.arange(300) % 2], ids=["equal", "mask"])
def test_centers_are_drawn_as_from_an_array(weight, tmp_path):
    X, y, *_ = table(tmp_path, 20_000)
    options = {"centers": "uniform", "n_units": 5, "sample_weight": np.resize(weight, len(y))}
    expected = fit(np.array(X), np.array(y), **options).info.center_indices
    assert np.array_equal(fit(X, y, **options).info.center_indices, expected)


def test_a_product_is_written_straight_to_a_file(long_table, tmp_path):
    X, out = long_table[0], np.lib.format.open_memmap(tmp_path / "f.npy", "w+", float, (LONG,))
    assert scratch(lambda: rf.matvec(KERNEL, X, CENTERS, WEIGHTS, out=out)[0]) < 2 * LONG
    np.testing.assert_allclose(out[::1000], MODEL.predict(np.array(X[::1000])), atol=1e-13)


def test_a_bad_value_far_into_the_file_is_named(tmp_path):
    X = np.zeros((400_000, 4), np.float32)
    X[399_998, 2] = np.nan
    with pytest.raises(ValueError, match=r"X\[399998, 2\] is NaN"):
        fit(mapped(tmp_path / "X.npy", X), X[:, 0])

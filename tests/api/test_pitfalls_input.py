"""Arrays as users hold them, and bad values, put to every call that takes them."""

import dask.array as da
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
from calls import CALLS, FITS, MOVING, each
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import rkhs_fast as rf

ARRAYS = ("X", "y", "centers", "weights", "sample_weight")
#: What some functions call these arguments.
NAMES = {"centers": "(centers|Z|X_new|model)", "weights": "(weights|W)"}


def weighted_case(call):
    return call.case(m=12, n=3) | {"sample_weight": np.arange(12.0) % 3 + 1, "intercept": True}


def arrays_of(call):
    return [name for name in ARRAYS if name in call.parameters]


class TestBuffers:
    @each()
    def test_any_container_is_as_a_clean_array(self, call, tmp_path):
        def mapped(A):
            np.save(path := tmp_path / f"{len(list(tmp_path.iterdir()))}.npy", A)
            return np.load(path, mmap_mode="r")

        def labelled(A):
            index = np.arange(len(A))[::-1]  # which must not be used to align anything
            return pd.DataFrame(A, index) if A.ndim == 2 else pd.Series(A, index)

        forms = {
            "read-only memory map": mapped,
            "Fortran, big-endian": lambda A: np.asfortranarray(A, ">f8"),
            "backwards": lambda A: np.repeat(A[::-1], 2, axis=0)[::-2],
            "unaligned": lambda A: np.frombuffer(b"." + A.tobytes(), offset=1).reshape(A.shape),
            "lists": np.ndarray.tolist,
            "pandas": labelled,
            "polars": lambda A: pl.DataFrame(A, orient="row") if A.ndim == 2 else pl.Series(A),
            "masked, with nothing hidden": np.ma.array,
        }
        case = weighted_case(call)
        expected = call.numbers(case)
        for form, convert in forms.items():
            found = call.numbers(case, **{name: convert(case[name]) for name in ARRAYS})
            assert_allclose(found, expected, rtol=1e-9, atol=1e-11, err_msg=form)

    @each(
        taking=["X"],
        but=[
            *MOVING,
            "kmeans",
            "matvec_vjp",
            "predict_gradient",
            "objective-square",
            "objective-hinge",
        ],
    )
    def test_a_sparse_matrix_is_as_a_dense_one(self, call):
        case = weighted_case(call)
        case["X"][::2, 0] = case["X"][::3, 1] = 0
        found = call.numbers(case, X=sparse.coo_matrix(case["X"]))
        assert_allclose(found, call.numbers(case), rtol=1e-4, atol=1e-6)

    @each()
    def test_small_integers_do_not_wrap_around(self, call):
        case = weighted_case(call) | {"kernel": rf.Gaussian(40.0)}
        whole = {
            "X": (100 + 45 * case["X"]).clip(0, 255).astype(np.uint8),
            "centers": (100 + 45 * case["centers"]).clip(0, 255).astype(np.uint8),
            "y": (case["y"] * (90 if call.loss == "square" else 1)).round().astype(np.int8),
            "weights": (case["weights"] * 120).astype(np.int8),
            "sample_weight": (case["sample_weight"] * 80).astype(np.uint8),
        }
        floats = {name: array.astype(np.float64) for name, array in whole.items()}
        assert_allclose(call.numbers(case, **whole), call.numbers(case, **floats), rtol=1e-9)

    @each(FITS)
    def test_a_model_owns_its_arrays_and_survives_a_memory_map(self, call, tmp_path):
        case, queries = weighted_case(call), np.eye(2)
        model = call(case)
        for name in ARRAYS:
            assert_array_equal(case[name], weighted_case(call)[name])
        expected = model.predict(queries)
        for name in ARRAYS:
            case[name][:] = np.nan
        assert_array_equal(model.predict(queries), expected)
        joblib.dump(model, tmp_path / "model")
        assert_array_equal(
            joblib.load(tmp_path / "model", mmap_mode="r").predict(queries), expected
        )

    @pytest.mark.parametrize(
        ("make", "use"),
        [
            (
                lambda X, y, Z, p: rf.UnitObjective(X, y, rf.Gaussian(), reg=1, sample_weight=p),
                lambda E: E.value([1], [[0, 0]]),
            ),
            (
                lambda X, y, Z, p: rf.reg_path(X, y, rf.Gaussian(), p, sample_weight=p),
                lambda path: np.r_[path.regs, path.model(0.1).predict([[0, 0]])],
            ),
            (
                lambda X, y, Z, p: rf.reg_path(X, y, rf.Gaussian(), p, centers=Z, sample_weight=p),
                lambda path: [path.model(reg).predict([[0, 0]]) for reg in (0.1, 1e-12)],
            ),
            (
                lambda X, y, Z, p: rf.factorize(X, rf.Gaussian(), noise=p),
                lambda factor: np.r_[factor.solve(np.ones(12)), factor.variance([[0, 0]])],
            ),
        ],
        ids=["UnitObjective", "exact path", "path with centres", "factorize"],
    )
    def test_other_objects_own_their_arrays(self, make, use):
        def arrays():
            case = weighted_case(CALLS["gram"])
            return [case[name] for name in ("X", "y", "centers", "sample_weight")]

        changed = arrays()
        thing = make(*changed)
        for array in changed:
            array[:] = 7
        assert_array_equal(use(thing), use(make(*arrays())))

    def test_a_model_from_a_memory_map_goes_into_every_call(self, tmp_path):
        case = CALLS["gram"].case()
        X, y, kernel = case["X"], case["y"], case["kernel"]
        model = rf.fit_exact(X, y, kernel, reg=1e-2)
        joblib.dump(model, tmp_path / "model")
        for use in [
            lambda f: f.predict_gradient(X),
            lambda f: f.rkhs_distance(rf.compress(f, 3)),
            lambda f: rf.certify(f, X, y).excess,
            lambda f: rf.fit_exact(X, y, kernel, reg=0.1, init=f).weights,
            lambda f: rf.fit_units(X, y, kernel, reg=0.1, init=f).weights,
        ]:
            assert_array_equal(use(joblib.load(tmp_path / "model", mmap_mode="r")), use(model))


def spoiled(array, value):
    """A copy with two bad entries, and the pattern of the first one's place."""
    first = (1,) * array.ndim
    array = np.ma.array(array, copy=True) if value is np.ma.masked else array.astype(type(value))
    array[first] = array[(-1,) * array.ndim] = value
    return array, rf"\[{', '.join(map(str, first))}\]"


class TestBadValues:
    @each()
    def test_an_entry_is_named_with_its_place(self, call):
        case = weighted_case(call)
        for name in arrays_of(call):
            for value in (np.nan, np.inf, -np.inf, 1j, np.ma.masked):
                array, place = spoiled(case[name], value)
                with pytest.raises(ValueError, match=rf"\b{NAMES.get(name, name)}{place}"):
                    call(case, **{name: array})

    @each(taking=["X"])
    def test_missing_values_of_frames_and_lists(self, call):
        case = weighted_case(call)
        rows = case["X"].tolist()
        rows[1][1] = None
        for X in (rows, pd.DataFrame(rows, dtype="Float64"), pl.DataFrame(rows, orient="row")):
            with pytest.raises((ValueError, TypeError), match=r"X\[1, 1\]"):
                call(case, X=X)

    @each()
    def test_shapes_that_do_not_fit(self, call):
        case = weighted_case(call)
        for name in arrays_of(call):
            array = case[name]
            wrong = [array[:, 0], array[:, :0]] if name in ("X", "centers") else [array[:-1]]
            wrong += [array[..., None, None], array.astype(str), [[1], [1, 2]]]
            if name == "centers" and "X" in call.parameters:
                wrong.append(array[:, :1])
            for value in wrong:
                with pytest.raises((ValueError, TypeError), match=rf"\b{NAMES.get(name, name)}\b"):
                    call(case, **{name: value})
        with pytest.raises(ValueError, match="2 features, but length_scale has 3"):
            call(case, kernel=rf.Gaussian([1, 1, 1]))

    @each(taking=["y"])
    def test_no_rows(self, call):
        case = call.case()
        with pytest.raises(ValueError, match="X has no rows"):
            call(case, X=case["X"][:0], y=case["y"][:0])

    @each(taking=["sample_weight"])
    def test_negative_or_vanishing_weights(self, call):
        case = weighted_case(call)
        with pytest.raises(ValueError, match=r"sample_weight\[1\] is -1"):
            call(case, sample_weight=spoiled(case["sample_weight"], -1.0)[0])
        with pytest.raises(ValueError, match="sample_weight is zero for every row"):
            call(case, sample_weight=np.zeros(12))

    @each(taking=["reg"])
    def test_reg(self, call):
        for reg in (-1e-300, np.nan, np.inf, 1j, "0.1"):
            with pytest.raises((ValueError, TypeError), match="reg must"):
                call(call.case(), reg=reg)

    @each(losses=["hinge", "logistic", "softmax"])
    def test_labels_that_the_loss_does_not_take(self, call):
        case = call.case()
        with pytest.raises(ValueError, match=r"\by\b.*row 1"):
            call(case, y=spoiled(case["y"], 2.0)[0])

    @each()
    def test_a_kernel_must_be_a_kernel(self, call):
        for kernel in ("rbf", rf.Gaussian, np.dot):
            with pytest.raises(TypeError, match="kernel must be a kernel object"):
                call(call.case(), kernel=kernel)

    @each(but=MOVING)
    def test_a_custom_kernel_that_returns_nan(self, call):
        message = "gradient" if call == CALLS["predict_gradient"] else "NaN"
        with pytest.raises(ValueError, match=message):
            call(call.case(), kernel=rf.CustomKernel(lambda A, B: np.nan * (A @ B.T)))

    @pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, [1, 0]])
    def test_a_length_scale_given_to_the_objective(self, value):
        E = rf.UnitObjective([[0, 0]], [1], rf.Gaussian(), reg=1)
        with pytest.raises(ValueError, match="length_scale must be"):
            E.value([1], [[0, 0]], length_scale=value)
        with pytest.raises(ValueError, match="length_scale must be"):
            E.solve([[0, 0]], length_scale=value)

    @each(taking=["centers"], but=["gram"])
    def test_a_dask_array_is_never_collected_silently(self, call):
        case = call.case()
        with pytest.raises(TypeError, match=r"Dask.*compute\(\)"):
            call(case, centers=da.from_array(case["centers"]))


@pytest.mark.parametrize("form", [list, tuple, lambda X: [list(row) for row in X]])
def test_masked_rows_in_a_list(form):
    X = np.ma.masked_equal([[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]], 6)
    with pytest.raises(ValueError, match=r"masked at Z\[2, 1\]"):
        rf.gram(rf.Linear(), X[:2], form(X))
    with pytest.raises(ValueError, match=r"masked at y\[2\]"):
        rf.fit_exact(X.data, list(X[:, 1]), rf.Linear(), reg=1)
    assert rf.gram(rf.Linear(), form(X[:2])).tolist() == [[5, 11], [11, 25]]

"""Inputs on which kernel libraries have given wrong answers, put to every call that takes them."""

import warnings

import numpy as np
import pytest
import reference
from calls import (
    CALLS,
    CHOSEN,
    EVALUATIONS,
    EXACT,
    FITS,
    GIVEN,
    MOVING,
    Call,
    each,
    given_centers,
    units,
)
from calls import exact as exact_fit
from numpy.testing import assert_allclose, assert_array_equal

import rkhs_fast as rf

KINKED = ["absolute", "hinge", "epsiloninsensitive", "quantile"]
VALUES = ["square", "epsiloninsensitive"]


def assert_same_answer(call, found, expected):
    """To rounding, or to the solver's tolerance if it has one that matters."""
    if call in MOVING.values() or call == CALLS["compress"]:
        assert_allclose(found[0], expected[0], rtol=0.02)
    elif reference.name_of(call.loss) in KINKED:
        assert_allclose(found, expected, rtol=1e-2, atol=1e-2)
        assert_allclose(found[0], expected[0], rtol=1e-2 if call == CALLS["rate-hinge"] else 3e-5)
    else:
        assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


def true_objective(model, case):
    problem = [case[name] for name in ("X", "y", "reg", "loss", "sample_weight")]
    return reference.objective(
        model.kernel, model.centers, model.weights, model.intercept, *problem
    )


def assert_honest(model, case):
    assert model.info.objective == pytest.approx(true_objective(model, case), rel=1e-7, abs=1e-12)


class TestCancellation:
    @each()
    @pytest.mark.parametrize("kernel", [rf.Gaussian(), rf.Exponential()], ids=reference.name_of)
    def test_timestamps(self, call, kernel):
        case = call.case() | {"kernel": kernel}
        shifted = {name: case[name] + [1.7e9, -3e5] for name in ("X", "centers")}
        assert_same_answer(call, call.numbers(case, **shifted), call.numbers(case))

    @each(but=["learn_scale"])
    def test_clusters_too_far_apart_for_centring(self, call):
        """K is 0 between the clusters at either distance."""
        case = call.case(n=6)

        def apart(distance):
            points = {name: case[name].copy() for name in ("X", "centers")}
            for array in points.values():
                array[::2, 0] += distance
            return call.numbers(case, **points)

        assert_same_answer(call, apart(1e9), apart(100))

    @each(EVALUATIONS)
    @pytest.mark.parametrize("dtype", [np.float32, np.float64])
    def test_a_far_query_does_not_spoil_the_others(self, call, dtype):
        case = call.case()
        case |= {name: case[name].astype(dtype) for name in ("X", "centers", "weights")}
        crowded = np.concatenate([np.full((40, 2), 1e9, dtype), case["X"]])
        assert_array_equal(call(case, X=crowded)[40:], call(case))

    def test_a_far_query_does_not_spoil_a_variance(self):
        factor = rf.factorize([[0], [1]], rf.Gaussian(), noise=0.1)
        assert_allclose(factor.variance([[0.3], [1e9]]), [*factor.variance([[0.3]]), 1], rtol=1e-14)

    @each(EXACT | GIVEN, losses=["square"])
    def test_a_copy_of_a_point_is_at_distance_zero(self, call, rng):
        """A distance of 1e-8 under the square root would show in the interpolant."""
        X = 3 + rng.normal(size=(24, 11))
        case = call.case() | {"X": X, "centers": X.copy(), "kernel": rf.Exponential(), "reg": 0}
        assert_allclose(call(case).predict(X.copy()), case["y"], rtol=0, atol=1e-11)


class TestUnitsOfMeasure:
    @each(but=["predict_gradient", "objective-square", "objective-hinge"])
    def test_the_size_of_x_is_only_relative_to_the_length_scale(self, call):
        case, unit = call.case(m=12, n=3), 2.0 ** np.array([-200, 200])
        scaled = {name: case[name] * unit for name in ("X", "centers")}
        found = call.numbers(case, kernel=rf.Gaussian(unit), **scaled)
        assert_same_answer(call, found, call.numbers(case, kernel=rf.Gaussian([1.0, 1.0])))

    @each(FITS, losses=["square"])
    @pytest.mark.parametrize("unit", [2.0**-200, 2.0**200], ids=["tiny", "huge"])
    def test_the_square_loss_is_linear_in_y(self, call, unit):
        case = call.case(m=12, n=3) | {"intercept": True}
        found = call.numbers(case, y=case["y"] * unit) / unit
        found[0] /= unit
        assert_same_answer(call, found, call.numbers(case))

    @each(FITS)
    @pytest.mark.parametrize("length_scale", [1e-8, 1e8])
    def test_k_is_the_identity_or_all_ones(self, call, length_scale):
        case = call.case(m=12, n=3) | {"kernel": rf.Gaussian(length_scale), "intercept": True}
        assert_honest(call(case), case)


class TestNearlySingular:
    @each(FITS, losses=["square"], but=["learn_scale"])
    @pytest.mark.parametrize("reg", [0, 2e-16])
    def test_a_repeated_row_is_averaged(self, call, reg):
        X, y = [[0], [0.4], [0.4], [1.1], [1.7]], [0, 1, 3, 0, 1]
        model = call(call.case(), X=X, y=y, centers=X, kernel=rf.Gaussian.from_gamma(1), reg=reg)
        assert_allclose(model.predict(X), [0, 2, 2, 0, 1], atol=1e-7)
        assert model.info.rank == 4

    @each(GIVEN)
    def test_copies_of_float32_centres(self, call):
        case = call.case()
        copies = np.tile(case["centers"], (8, 1)).astype(np.float32)
        model = call(case, centers=copies)
        assert model.info.rank == 5
        assert_allclose(model.predict(case["X"]), call(case).predict(case["X"]), atol=1e-5)

    @each(taking=["weights"], but=["objective-square", "objective-hinge", "compress"])
    def test_a_unit_split_into_copies(self, call):
        case = call.case()
        split = {
            "centers": np.tile(case["centers"], (8, 1)),
            "weights": np.tile(case["weights"], 8),
        }
        split["weights"] /= 8
        assert_same_answer(call, call.numbers(case, **split), call.numbers(case))

    def test_compress_merges_copies(self, rng):
        centers = np.tile(rng.normal(size=(5, 2)), (8, 1)).astype(np.float32)
        model = rf.KernelModel(rf.Gaussian(), centers, rng.normal(size=40))
        for n_units in (5, 20):
            assert_allclose(
                rf.compress(model, n_units).predict(centers), model.predict(centers), atol=1e-10
            )

    @each(taking=["y"], losses=["square"])
    def test_dense_float32_points_are_fitted_in_float64(self, call):
        X = np.linspace(0, 1, 300, dtype=np.float32)[:, None]
        single = {"X": X, "y": np.sin(9 * X[:, 0]), "centers": X[::60]}
        case = call.case() | {"kernel": rf.Gaussian.from_gamma(10), "reg": 3e-8}
        double = {name: array.astype(np.float64) for name, array in single.items()}
        assert_allclose(call.numbers(case, **single), call.numbers(case, **double), atol=1e-9)

    @each(EXACT | GIVEN, losses=["square"])
    def test_dense_points_against_the_reference(self, call):
        X = np.linspace(0, 1, 300, dtype=np.float32)[:, None]
        y, kernel = np.sin(9 * X[:, 0]), rf.Gaussian.from_gamma(10)
        model = call(call.case(), X=X, y=y, centers=X, kernel=kernel, reg=3e-8)
        weights, _ = reference.ridge(kernel, X, y, 3e-8)
        assert_allclose(model.predict(X), reference.gram(kernel, X) @ weights, atol=1e-6)


class TestWeights:
    @each(taking=["sample_weight"])
    def test_a_row_of_weight_zero_is_as_if_absent(self, call):
        case = call.case() | {"intercept": True}
        wild = case["y"][:1] * (1e12 if reference.name_of(call.loss) in VALUES else 1)
        found = call.numbers(
            case,
            X=np.r_[[[500, 500]], case["X"]],
            y=np.r_[wild, case["y"]],
            sample_weight=np.r_[0, np.ones(24)],
        )
        assert_allclose(found, call.numbers(case), rtol=1e-10, atol=1e-12)

    @each(EXACT | GIVEN | {"objective": CALLS["objective-hinge"]})
    def test_a_whole_weight_is_a_repeated_row(self, call, rng):
        case, counts = call.case() | {"intercept": True}, rng.integers(0, 4, 24)
        repeated = {name: np.repeat(case[name], counts, axis=0) for name in ("X", "y")}
        found = call.numbers(case, sample_weight=counts)
        assert_same_answer(call, found, call.numbers(case, **repeated))

    @each(taking=["sample_weight"])
    def test_only_the_ratios_of_weights_matter(self, call, rng):
        case, weight = call.case(), rng.integers(1, 4, 24)
        tiny, huge = (call.numbers(case, sample_weight=weight * 2.0**e) for e in (-1060, 1020))
        assert_same_answer(call, tiny, huge)

    @each(EXACT | CHOSEN, but=["kmeans"])
    def test_indices_are_the_callers(self, call):
        case = call.case() | {"sample_weight": np.arange(24) % 3}
        model = call(case)
        assert_array_equal(case["X"][model.info.center_indices], model.centers)
        assert case["sample_weight"][model.info.center_indices].all()
        if (multipliers := model.info.multipliers) is not None:
            assert multipliers.shape == case["y"].shape
            assert not multipliers[::3].any()

    @each(FITS, losses=["softmax"])
    @pytest.mark.parametrize("intercept", [False, True])
    def test_a_class_of_weight_zero_keeps_its_column(self, call, intercept):
        labels = np.arange(24) % 3
        X = call.case()["X"] / 4 + 3.0 * labels[:, None]
        problem = {"X": X, "y": np.eye(3)[labels], "centers": X[:6], "sample_weight": labels > 0}
        found = call(call.case(), intercept=intercept, **problem).predict(X).argmax(axis=1)
        assert_array_equal(found[labels > 0], labels[labels > 0])

    @each(FITS, losses=["hinge", "logistic"])
    def test_a_sign_of_weight_zero_leaves_a_single_class(self, call):
        case = call.case()
        with pytest.raises(ValueError, match="single class among the rows of positive weight"):
            call(case, sample_weight=case["y"] > 0)


class TestEndlessSolvers:
    """Years, unscaled, make K 1e13 and leave almost no digits for the margins."""

    X = np.arange(1900.0, 2026, 25)[:, None]
    y = np.array([1.0, -1] * 3)
    kernel = rf.Polynomial(degree=2)

    @pytest.mark.parametrize("loss", ["hinge", "absolute", "logistic"])
    @pytest.mark.parametrize(
        "fit", [exact_fit(), given_centers, units()], ids=["exact", "given", "moving"]
    )
    @pytest.mark.parametrize("intercept", [False, True])
    def test_a_fit_ends_and_is_right_or_warns(self, fit, loss, intercept):
        call = Call(fit, loss)
        problem = {"X": self.X, "y": self.y, "kernel": self.kernel, "intercept": intercept}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = call(call.case(), centers=self.X, reg=1 / 12, **problem)
        assert {w.category for w in caught} <= {rf.ConvergenceWarning, rf.AccuracyWarning}
        assert caught or model.info.converged
        if not caught:
            # No better than the optimum: the line from +1 to -1, or f = 0.
            line = 0.8 if loss == "absolute" else 1 if loss == "hinge" else np.log(2)
            assert reference.loss(loss, model.predict(self.X), self.y).mean() <= line * 1.001
        for w in caught:
            if w.category is rf.ConvergenceWarning and loss != "logistic":
                assert "gap" in str(w.message)

    def test_a_certificate_ends_and_holds(self):
        """A line through the outer years has E below 0.81, and f = 0 has 1."""
        zero = rf.KernelModel(self.kernel, self.X[:1], [0.0])
        for effort in ("none", "low", "auto", "high"):
            problem = {"reg": 1 / 12, "loss": "hinge", "intercept": True}
            assert rf.certify(zero, self.X, self.y, effort=effort, **problem).excess > 0.19


class TestMeaning:
    @each(FITS, losses=VALUES)
    @pytest.mark.parametrize("level", [1000, 0, -1.7e9])
    def test_a_constant_target(self, call, level):
        case = call.case() | {"y": np.full(24, level), "intercept": True}
        slack = getattr(call.loss, "epsilon", 0) + 1e-9
        assert_allclose(call(case).predict(3 * case["X"]), level, rtol=1e-14, atol=slack)

    @each(taking=["intercept"], losses=VALUES, but=["certify-square"])
    def test_the_intercept_is_not_penalised(self, call):
        case = call.case() | {"intercept": True}
        raised, plain = call.numbers(case, y=case["y"] + 1e6), call.numbers(case)
        raised[1:] -= 1e6 * isinstance(call(case), rf.KernelModel)
        assert_same_answer(call, raised, plain)

    @each(but=[*EVALUATIONS, *MOVING, "matvec_vjp"])
    @pytest.mark.parametrize(
        ("function", "message"),
        [
            (lambda A, B: np.tanh(2 * A @ B.T - 1) - 0.5, "not positive semidefinite"),
            (lambda A, B: -A @ B.T, "not positive semidefinite"),
            (lambda A, B: 1 + A @ B.T + 0.01 * A[:, :1], "not symmetric"),
        ],
        ids=["indefinite", "negative", "asymmetric"],
    )
    def test_what_is_no_kernel_is_refused(self, call, function, message):
        with pytest.raises(ValueError, match=message):
            call(call.case(), kernel=rf.CustomKernel(function))

    def test_one_triangle_is_never_used_silently(self, rng):
        X, kernel = rng.normal(size=(5, 2)), rf.CustomKernel(lambda A, B: A @ B.T + A[:, :1])
        with pytest.raises(ValueError, match="not symmetric"):
            rf.gram(kernel, X)
        assert_allclose(rf.gram(kernel, X, X), kernel.function(X, X))

    @each(FITS, losses=VALUES)
    @pytest.mark.parametrize(("m", "k"), [(1, None), (1, 3), (3, 7)])
    @pytest.mark.parametrize("intercept", [False, True])
    def test_fewer_rows_than_outputs_or_units(self, call, m, k, intercept):
        case = call.case(m=m, k=k) | {"intercept": intercept}
        case["centers"] = np.r_[case["X"], case["centers"]]
        model = call(case)
        assert model.predict(case["X"]).shape == case["y"].shape
        assert_honest(model, case)
        if call.loss == "square":
            best = reference.ridge(model.kernel, case["X"], case["y"], 1e-2, intercept=intercept)
            expected = rf.KernelModel(model.kernel, case["X"], *best)
            assert_allclose(model.predict(case["X"]), expected.predict(case["X"]), atol=1e-6)

    @each(CHOSEN | MOVING, but=["learn_scale"])
    def test_more_units_than_rows_give_the_exact_model(self, call):
        case = call.case(m=9) | {"n_units": 10**12}
        model = call(case)
        assert model.n_units <= 9
        best = Call(exact_fit())(case).info.objective
        assert model.info.objective == pytest.approx(best, rel=1e-4)

    @each(but=FITS, losses=["square"])
    @pytest.mark.parametrize("k", [None, 3])
    def test_one_row_and_one_centre(self, call, k):
        assert np.isfinite(call.numbers(call.case(m=1, n=1, k=k))).all()

    @each(but=["predict_gradient", "objective-square", "objective-hinge"])
    def test_a_constant_column_changes_nothing(self, call):
        case = call.case()
        wider = {name: np.insert(case[name], 1, 7e5, axis=1) for name in ("X", "centers")}
        assert_same_answer(call, call.numbers(case, **wider), call.numbers(case))

    @each(FITS)
    @pytest.mark.parametrize("intercept", [False, True])
    def test_a_kernel_that_is_zero_on_the_data(self, call, intercept):
        case = call.case() | {"X": np.zeros((24, 2)), "kernel": rf.Linear(), "intercept": intercept}
        assert_honest(call(case), case)

    @each(FITS)
    def test_all_rows_alike(self, call):
        case = call.case() | {"X": np.full((24, 2), 0.5)}
        assert_honest(call(case), case)

    @each(EVALUATIONS)
    @pytest.mark.parametrize("k", [None, 1, 3])
    def test_no_queries(self, call, k):
        case = call.case(k=k)
        assert call(case, X=np.empty((0, 2))).shape == (0, *call(case).shape[1:])

    def test_no_queries_for_a_variance(self):
        assert rf.factorize([[0]], rf.Gaussian(), noise=1).variance(np.empty((0, 1))).shape == (0,)

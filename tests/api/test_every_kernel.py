"""Every kernel at every entry point, with each argument as one number and as one per feature."""

import dataclasses
import importlib
import io
import itertools
import pickle

import calls
import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose

import rkhs_fast as rf
from rkhs_fast import sklearn

D = 2
LEAVES = [*reference.KERNELS, rf.Periodic(1.2, period=4.5)]
NESTINGS = [
    lambda k: k,
    lambda k: k + rf.Constant(0.5),
    lambda k: rf.Gaussian(3.0) * k,
    lambda k: 2 * k,
    lambda k: k.on([1, 0]),
    lambda k: rf.Transformed(k, [[1.0, 0.3], [-0.4, 0.8]]),
]


def forms(kernel, factors):
    """The kernel with each set of its lengths given per feature. The first has none."""
    names = [name for name in ("length_scale", "period") if hasattr(kernel, name)]
    choices = [(getattr(kernel, name), getattr(kernel, name) * factors) for name in names]
    return [
        dataclasses.replace(kernel, **dict(zip(names, values, strict=True)))
        for values in itertools.product(*choices)
    ]


def process(**options):
    def fit(kernel, X, y):
        gp = rf.fit_gp(X[:-3], y[:-3], kernel, tol=0.1, **options).updated(X[-3:], y[-3:])
        return gp.predict(X), gp.std(X), gp.sample(X[:2], 1)

    return fit


def estimator(cls, method, **options):
    def fit(kernel, X, y):
        fitted = cls(kernel=kernel, **options).fit(X, y > 0 if "proba" in method else y)
        return getattr(fitted, method)(X)

    return fit


def tune(kernel, X, y):
    return rf.tune(X, y, kernel).score


def stored(kernel, X, centers, weights):
    (model := rf.KernelModel(kernel, centers, weights)).save(file := io.BytesIO())
    copies = rf.load(io.BytesIO(file.getvalue())), pickle.loads(pickle.dumps(model))
    assert all(copy.kernel == kernel for copy in copies)
    return model.feature_importances(X), model.to_onnx().ir_version, copies[0].predict(X)


def gram_vjp(kernel, X, centers):
    return rf.gram_vjp(kernel, X, centers, kernel(X, centers)).d_X


def objective(kernel, X, y, centers, weights):
    E = rf.UnitObjective(X, y, kernel, reg=0.01)
    found = E.value_and_grad(weights, centers, wrt=["centers", "parameters"])
    return found.value, found.d_centers


def adapter(framework):
    def gram(kernel, X):
        convert = pytest.importorskip(framework).asarray
        module = importlib.import_module(f"rkhs_fast.{framework.partition('.')[0]}")
        return np.asarray(module.gram(kernel, convert(X.astype(np.float32))))

    return gram


def smoothness(kernel, X, centers, weights):
    model = rf.KernelModel(kernel, centers, weights)
    return rf.theory.difference_bound(model, X), rf.bounds.compression_bound(model, 2)


def lipschitz(kernel, centers, weights):
    return rf.theory.lipschitz_bound(rf.KernelModel(kernel, centers, weights))


def spectrum(kernel, X):
    rf.theory.check_positive_semidefinite(kernel, X)
    return rf.theory.mercer_spectrum(X, kernel).eigenvalues


FUNCTIONS = {
    "gp": process(),
    "gp-units": process(n_units=4),
    "gp-units-kept": process(n_units=4, learn=False),
    "regressor": estimator(sklearn.KernelRegressor, "predict", reg=0.01, n_units=3, tol=0.1),
    "classifier": estimator(sklearn.KernelClassifier, "predict_proba", reg=0.01),
    "objective-square": objective,  # the shared one needs a kernel with a length_scale of its own
    "torch": adapter("torch"),
    "jax": adapter("jax.numpy"),
    "ridge": estimator(sklearn.KernelRidge, "predict"),
    "features": estimator(sklearn.KernelFeatures, "transform", n_units=3, centers="kmeans"),
} | {f.__name__: f for f in (tune, stored, gram_vjp, smoothness, lipschitz, spectrum)}
CALLS = {name: call for name, call in calls.CALLS.items() if call.loss in ("square", "logistic")}
CALLS |= {name: calls.Call(function) for name, function in FUNCTIONS.items()}
#: These learn each length, so the form changes their answers.
BY_FORM = {"gp", "gp-units", "learn_scale"}


@pytest.mark.parametrize("name", CALLS)
def test_equal_lengths_per_feature_act_as_one_length(name):
    call, rng = CALLS[name], np.random.default_rng(list(name.encode()))
    case = call.case(m=16, d=D, n=3)
    for leaf in LEAVES:
        nested = NESTINGS[rng.integers(len(NESTINGS))]
        factors = rng.uniform(0.7, 1.5, D) if name in BY_FORM else np.ones(D)
        first, *others = (call.numbers(case, kernel=nested(k)) for k in forms(leaf, factors))
        for found in others:
            assert not np.isnan(found).any(), nested(leaf)
            if name not in BY_FORM:
                assert_allclose(found, first, 1e-6, 1e-8, err_msg=str(nested(leaf)))


@pytest.mark.parametrize(
    "kernel", [rf.Gaussian(2), rf.Exponential(2), rf.Matern(2), rf.LaplacianL1(2)], ids=str
)
def test_the_fourier_transform(rng, kernel):
    frequencies = rng.normal(size=(5, D))
    assert_allclose(
        *(rf.theory.fourier_transform(k, frequencies) for k in forms(kernel, np.ones(D)))
    )


def test_periods_per_feature_in_a_model_of_few_units(rng):
    X, kernel = rng.uniform(0, 1000, (300, 2)), rf.Periodic(period=[7.0, 365.0])
    truth = rf.KernelModel(kernel, [[1.0, 50.0], [4.0, 200.0]], [1.0, -2.0])
    y = truth.predict(X)
    for fitted in (
        rf.fit_units(X, y, kernel, reg=1e-6, n_units=5),
        rf.compress(rf.fit_exact(X, y, kernel, reg=1e-6), 5),
        rf.fit_gp(X, y, kernel, noise=1e-2, learn=False, n_units=30),
    ):
        assert np.std(fitted.predict(X + 3) - truth.predict(X + 3)) < 0.1 * y.std()

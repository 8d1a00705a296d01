"""Every public function matches columns by name, or refuses and names those that differ.

A case is a function of two makers of tables. Those of `a` set the names, and those of `b`
have the same numbers under columns that are reordered or renamed. The last test walks the public
interface, and fails on a function that takes columns and has no case.
"""

import importlib
import inspect
import pickle
import pkgutil
import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

import rkhs_fast as rf
import rkhs_fast.plot
import rkhs_fast.sklearn as sk
from rkhs_fast.interpolate import RBFInterpolator

_rng = np.random.default_rng(0)
X, Y = _rng.normal(size=(2, 12, 2))
Z, W = _rng.normal(size=(2, 3, 2))
KERNEL, REG = rf.Gaussian([0.7, 2.0]), {"reg": 1e-2}
STRINGS = "alpha", "beta", "gamma"


def _pandas(data, labels):
    return pd.DataFrame(data, columns=pd.Index(labels))


def _by_column(make):
    return lambda data, labels: make(dict(zip(labels, data.T, strict=True)))


#: How to make a table, its two labels, and one that it does not have.
KINDS = {
    "pandas": (_pandas, STRINGS),
    "integers": (_pandas, (10, 20, 777)),
    "levels": (_pandas, (("a", 1), ("a", 2), ("b", 777))),
    "polars": (_by_column(pl.DataFrame), STRINGS),
    "table": (_by_column(pa.table), STRINGS),
    "batch": (_by_column(pa.record_batch), STRINGS),
}


def exact(t, **options):
    return rf.fit_exact(t(X), t(Y), KERNEL, intercept=True, **REG | options)


def units(t, features=None, targets=None, **options):
    data = (features or t)(X), (targets or t)(Y)
    return rf.fit_units(*data, KERNEL, move_centers=False, **REG | options)


def process(t, **options):
    return rf.fit_gp(t(X), t(Y), KERNEL, noise=0.1, learn=False, **options)


def local(t):
    return rf.fit_local(t(X), t(Y), KERNEL, cell_size=2, **REG)


def local_process(t):
    return process(t, method="local")


def factor(t):
    return pickle.loads(pickle.dumps(rf.factorize(t(X), KERNEL, noise=0.1).extended(Z)))


def objective(t):
    return rf.UnitObjective(t(X), t(Y), KERNEL, **REG)


def drawn(ax):
    parts = [line.get_xydata() for line in ax.lines] + [[bar.get_width()] for bar in ax.patches]
    parts += [part for c in ax.collections[1:] for part in (c.get_offsets(), c.get_array())]
    plt.close(ax.figure)
    return parts


def queried(make, owner, *methods):
    return {
        f"{owner}.{name}": [lambda a, b, name=name: getattr(make(a), name)(b(Z))]
        for name in methods
    }


def paired(function):
    return [lambda a, b: function(KERNEL, a(X), b(Z))]


def estimator_cases(cls, targets, methods, **options):
    def fitted(t, **more):
        return cls(**options | more).fit(t(X), t(Y) if targets is Y else targets)

    name = f"sklearn.{cls.__name__}"
    cases = queried(fitted, name, *methods) | {f"{name}.fit": []}
    if hasattr(cls, "score"):
        cases[f"{name}.score"] = [lambda a, b: fitted(a).score(b(X), targets)]
    if targets is Y:
        cases[f"{name}.score"] += [lambda a, b: fitted(a).score(a(X), b(Y))]
    if cls is not sk.GaussianProcessRegressor:
        cases[f"{name}.fit"] += [lambda a, b: fitted(a).model_.predict(b(Z))]
    if "centers" in cls().get_params():
        cases[f"{name}.__init__"] = [lambda a, b: fitted(a, centers=b(Z)).model_]
    return cases


FIXED = {"kernel": KERNEL, "n_units": 3, "move_centers": False} | REG
OF_A_PROCESS = "predict", "predict_gradient", "std", "std_gradient", "covariance"
CASES = {
    "interpolate.RBFInterpolator.__init__": [lambda a, b: RBFInterpolator(a(X), Y)(b(Z))],
    "gram": paired(rf.gram),
    "Kernel.__call__": [lambda a, b: KERNEL(a(X), b(Z))],
    "matvec": [lambda a, b: rf.matvec(KERNEL, a(X), b(Z), W)],
    "gram_vjp": [lambda a, b: rf.gram_vjp(KERNEL, a(X), b(Z), np.ones((12, 3))).d_X],
    "matvec_vjp": [
        lambda a, b: rf.matvec_vjp(KERNEL, a(X), b(Z), W, Y).d_X,
        lambda a, b: rf.matvec_vjp(KERNEL, X, Z, a(W), b(Y)).d_X,
    ],
    "KernelModel.__init__": [
        lambda a, b: rf.KernelModel(KERNEL, a(Z), W).predict(b(X)),
        lambda a, b: rf.KernelModel(KERNEL, b(Z), W, feature_names=exact(a).feature_names),
        lambda a, b: rf.KernelModel(KERNEL, Z, b(W), target_names=exact(a).target_names),
    ],
    **queried(exact, "KernelModel", "predict", "predict_gradient", "feature_importances"),
    "KernelModel.rkhs_inner": [lambda a, b: exact(a).rkhs_inner(units(a, b, centers=a(Z)))],
    "KernelModel.rkhs_distance": [
        lambda a, b: exact(a).rkhs_distance(units(a, targets=b, centers=Z))
    ],
    "fit_exact": [
        lambda a, b: exact(a, init=units(b, centers=Z)),
        lambda a, b: rf.certify(exact(a, reg=[0.1, 0.2]), b(X), b(Y)).objective,
    ],
    "fit_units": [
        lambda a, b: units(a, centers=b(Z)),
        lambda a, b: units(a, init=rf.KernelModel(KERNEL, b(Z), b(W))),
        lambda a, b: rf.certify(units(a, centers=Z, reg=[0.1, 0.2]), b(X), b(Y)).objective,
    ],
    "reg_path": [
        lambda a, b: rf.reg_path(a(X), Y, KERNEL, [0.1], centers=b(Z)).model(),
        lambda a, b: rf.certify(rf.reg_path(a(X), a(Y), KERNEL, [1]).model(), b(X), b(Y)).objective,
    ],
    "compress": [lambda a, b: rf.certify(rf.compress(exact(a), 1), b(X), b(Y)).objective],
    "certify": [
        lambda a, b: rf.certify(exact(a), b(X), Y).objective,
        lambda a, b: rf.certify(exact(a), X, b(Y)).objective,
    ],
    "fit_gp": [lambda a, b: process(a, n_units=3).updated(b(Z), b(W)).predict(b(X))],
    **queried(process, "GaussianProcess", *OF_A_PROCESS),
    "fit_local": [lambda a, b: rf.certify(rf.compress(local(a), 1), b(X), b(Y)).objective],
    **queried(local, "LocalModel", "predict", "predict_gradient", "feature_importances"),
    **queried(local_process, "LocalProcess", *OF_A_PROCESS),
    "LocalProcess.sample": [lambda a, b: local_process(a).sample(b(Z), 2)],
    "LocalProcess.updated": [lambda a, b: local_process(a).updated(b(Z), b(W)).predict(b(X))],
    "GaussianProcess.sample": [lambda a, b: process(a).sample(b(Z), 2)],
    "GaussianProcess.updated": [
        lambda a, b: process(a).updated(b(Z), W).model,
        lambda a, b: process(a).updated(Z, W).updated(Z, b(W)).model,
    ],
    "factorize": [lambda a, b: rf.factorize(a(X), KERNEL, noise=0.1).variance(b(Z))],
    **queried(factor, "Factorization", "variance", "covariance"),
    "Factorization.extended": [lambda a, b: factor(a).extended(b(Z)).logdet()],
    "UnitObjective.__init__": [lambda a, b: objective(a).solve(Z).predict(b(X))],
    "UnitObjective.solve": [lambda a, b: objective(a).solve(b(Z))],
    "UnitObjective.value": [lambda a, b: objective(a).value(b(W), Z)],
    "UnitObjective.value_and_grad": [lambda a, b: objective(a).value_and_grad(W, b(Z)).d_weights],
    "bounds.pointwise_distance": [
        lambda a, b: rf.bounds.pointwise_distance(a(X), b(Z), KERNEL, excess=0.1, **REG)
    ],
    "theory.kernel_distance": paired(rf.theory.kernel_distance),
    "theory.difference_bound": [
        lambda a, b: rf.theory.difference_bound(exact(a), b(X), Z),
        lambda a, b: rf.theory.difference_bound(exact(a), X, b(Z)),
        lambda a, b: rf.theory.difference_bound(exact(np.asarray), a(X), b(Z)),
    ],
    "theory.uniform_bound": [
        lambda a, b: rf.theory.uniform_bound(rf.KernelModel(rf.Linear([1, 2]), a(Z), W), b(X))
    ],
    "theory.mercer_spectrum": [
        lambda a, b: rf.theory.mercer_spectrum(a(X), KERNEL).eigenfunctions(2).predict(b(Z))
    ],
    "plot.excess": [
        lambda a, b: drawn(rf.plot.excess([units(a, centers=Z)], b(X), b(Y), methods="sharp"))
    ],
    "plot.feature_importances": [lambda a, b: drawn(rf.plot.feature_importances(exact(a), b(X)))],
    "plot.effect": [lambda a, b: drawn(rf.plot.effect(exact(a), b(X), 1))],
    "sklearn.TableEncoder.fit": [],
    "sklearn.TableEncoder.fit_transform": [],
    "sklearn.TableEncoder.transform": [lambda a, b: sk.TableEncoder().fit(a(X)).transform(b(Z))],
    "plot.fit": [lambda a, b: drawn(rf.plot.fit(exact(a), b(X), b(Y)))],
    "sklearn.from_estimator": [
        lambda a, b: sk.from_estimator(sk.KernelRidge([1, 2]).fit(a(X), Y)).predict(b(Z))
    ],
    **estimator_cases(sk.KernelRegressor, Y, ["predict", "predict_interval"], **FIXED),
    **estimator_cases(sk.KernelRidge, Y, ["predict"], kernel=KERNEL),
    **estimator_cases(sk.GaussianProcessRegressor, Y, ["predict", "sample_y"], optimizer=None),
    **estimator_cases(sk.KernelFeatures, None, ["transform"], kernel=KERNEL, n_units=3),
    **estimator_cases(
        sk.KernelClassifier,
        Y[:, 0] > 0,
        ["predict", "predict_proba", "predict_log_proba", "decision_function"],
        **FIXED,
    ),
    "sklearn.KernelFeatures.fit_transform": [
        lambda a, b: sk.KernelFeatures(KERNEL, centers=b(Z)).fit_transform(a(X))
    ],
}
#: A kernel's parameters go by position, so these have to refuse a model in another order.
REFUSING = "KernelModel.rkhs_inner", "KernelModel.rkhs_distance"
#: These meet no second set of columns, and return nothing that takes one.
ALONE = {
    "tune",
    "Kernel.diag",
    "PolynomialTrend.__call__",
    # scikit-learn hands these its validated arrays.
    "sklearn.GPKernel.__call__",
    "sklearn.GPKernel.diag",
    *(f"Factorization.{name}" for name in ("solve", "log_likelihood", "log_likelihood_and_grad")),
    *(f"bounds.{name}" for name in ("condition", "modulus_of_continuity", "rate")),
    *(f"bounds.{name}" for name in ("solution_bounds", "compression_bound", "variation")),
    *(f"theory.{name}" for name in ("check_positive_semidefinite", "effective_dimension")),
    "theory.lipschitz_bound",
    # Only the library calls these constructors.
    "GaussianProcess.__init__",
    "LocalProcess.__init__",
    "theory.MercerSpectrum.__init__",
}
#: Parameters that hold columns, or a model that has names for them.
COLUMNS = re.compile(r"([XYZWGy](_\w+)?|centers|weights|models?|other|init|estimator)$")

every_case = pytest.mark.parametrize(
    ("name", "case"),
    [pytest.param(n, c, id=f"{n}-{i}") for n, cases in CASES.items() for i, c in enumerate(cases)],
)


def numbers(result):
    if isinstance(result, rf.KernelModel):
        result = result.predict(X)
    parts = result if isinstance(result, list) else [result]
    return np.concatenate([np.ravel(part) for part in parts], dtype=float)


@pytest.mark.parametrize("kind", KINDS)
@every_case
def test_columns_are_matched_or_refused(name, case, kind):
    make, (one, two, other) = KINDS[kind]

    def first(data):
        return make(data, [one, two])

    expected, refusal = numbers(case(first, first)), None
    try:
        found = numbers(case(first, lambda data: make(data[:, ::-1], [two, one])))
    except ValueError as error:
        refusal = str(error)
    if refusal is None:
        assert_allclose(found, expected, rtol=1e-6, atol=1e-9)
    elif name in REFUSING:
        assert f"{(two, one)}, not {(one, two)}" in refusal
    else:  # as scikit-learn requires of an estimator
        assert name.startswith("sklearn.") and "must be in the same order" in refusal
    with pytest.raises(ValueError, match=r"gamma|777"):
        case(first, lambda data: make(data[:, ::-1], [other, one]))


def test_a_start_is_put_in_the_order_of_the_data():
    """A fit that converges would hide a wrong start, but for the steps that it takes."""

    def steps_from(*start):
        return rf.fit_units(*data, init=rf.KernelModel(KERNEL, *start), **options).info.n_iter

    data = _pandas(X, ["a", "b"]), _pandas(Y, ["a", "b"])
    options = FIXED | {"loss": rf.losses.Huber(0.5), "intercept": True}
    best = rf.fit_units(*data, **options)
    centers, weights, b = best.centers, best.weights, best.intercept
    turned = (_pandas(part[:, ::-1], ["b", "a"]) for part in (centers, weights))
    fewest = steps_from(*turned, b[::-1])
    assert fewest == steps_from(centers, weights, b)
    assert fewest < steps_from(centers, weights[:, ::-1], b)
    assert fewest < steps_from(centers, weights, b[::-1])


def public_functions():
    """Those of every public module. PyTorch and JAX take only their own tensors."""
    found = {module.name for module in pkgutil.iter_modules(rf.__path__)}
    found -= {"torch", "jax", "cython_api"}
    seen = set()
    for prefix in "", *sorted(f"{name}." for name in found if not name.startswith("_")):
        module = importlib.import_module(f"rkhs_fast.{prefix}".rstrip("."))
        for name in module.__all__:
            if not callable(value := getattr(module, name)) or value in seen:
                continue
            seen.add(value)
            if not inspect.isclass(value):
                yield prefix + name, value
                continue
            for key, method in inspect.getmembers(value, inspect.isfunction):
                inherited = value is not rf.Kernel and method is getattr(rf.Kernel, key, None)
                if not inherited and (key[0] != "_" or key in ("__init__", "__call__")):
                    yield f"{prefix}{name}.{key}", method


def test_every_public_function_that_takes_columns_has_a_case():
    taking = {
        name
        for name, function in public_functions()
        if any(map(COLUMNS.match, inspect.signature(function).parameters))
    }
    assert taking == CASES.keys() | ALONE

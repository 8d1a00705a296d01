"""What a release promises, as data. ``python released.py FOLDER`` records the installed version.

The records in ``fixtures/v1`` and ``v2`` come from versions 0.1.0 and 0.2.0, and are never made
again.
"""

import dataclasses
import importlib.util
import inspect
import io
import json
import pickle
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel

import rkhs_fast as rf
from rkhs_fast import bounds, cython_api, losses, theory
from rkhs_fast.sklearn import (
    GaussianProcessRegressor,
    KernelClassifier,
    KernelFeatures,
    KernelRegressor,
    KernelRidge,
)

MODULES = ["", ".kernels", ".losses", ".bounds", ".theory", ".plot", ".sklearn", ".cython_api"]
#: The adapters whose framework is not installed.
ABSENT = [f".{name}" for name in ("torch", "jax") if not importlib.util.find_spec(name)]
MODULES += [suffix for suffix in (".torch", ".jax") if suffix not in ABSENT]
#: Public, though not in their module's ``__all__``.
UNLISTED = {"": ["__version__"], ".sklearn": ["PairwiseKernel"], ".cython_api": ["get_include"]}
#: Only the library makes these, from its private objects.
NO_CONSTRUCTOR = (rf.Factorization, rf.GaussianProcess, rf.RegPath, rf.State, theory.MercerSpectrum)
NO_CONSTRUCTOR += (rf.LocalModel, rf.LocalProcess)


def public(value):
    return [name for name in dir(value) if not name.startswith("_")]


def parameters(function):
    """Each as "name kind", or "name kind default"."""
    return [
        f"{p.name} {p.kind.name}" + ("" if p.default is p.empty else f" {p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def public_names():
    for suffix in MODULES:
        module = importlib.import_module(f"rkhs_fast{suffix}")
        for name in [*getattr(module, "__all__", ()), *UNLISTED.get(suffix, ())]:
            yield f"{module.__name__}.{name}", getattr(module, name)


def describe():
    """For each public name, its parameters and a list of other facts. Either may be missing."""
    names, api = dict(public_names()), {}
    classes = [value for value in names.values() if inspect.isclass(value)]
    for name, value in names.items():
        api[name] = entry = {}
        if inspect.isclass(value):
            entry["facts"] = [
                f"is a {base.__name__}"
                for base in value.__mro__[1:-1]
                if base in classes or base.__module__ in ("builtins", "sklearn.base")
            ]
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            entry["facts"] += [f"has the field {field.name}" for field in fields]
            if issubclass(value, Exception):
                continue
            if value not in NO_CONSTRUCTOR:
                entry["parameters"] = parameters(value)
            for member in public(value) + [m for m in dir(value) if m == "__call__"]:
                method = getattr(value, member)
                ours = inspect.isroutine(method) and method.__module__.startswith("rkhs_fast")
                signed = ours and callable(method)  # scikit-learn's own follow its version
                api[f"{name}.{member}"] = {"parameters": parameters(method)} if signed else {}
        elif callable(value):
            entry["parameters"] = parameters(value)
        elif isinstance(value, tuple):
            entry["facts"] = [f"holds {item!r}" for item in value]
    api["cython_api.pxd"] = {"facts": declarations()}
    for name, capsule in cython_api.__pyx_capi__.items():
        # Cython refuses to import a compiled client unless this text is what it was built with.
        api[f"cython_api.pxd.{name}"] = {"facts": [repr(capsule).split('"')[1]]}
    return api


def declarations():
    """The constants, the functions, and each struct whole, since its layout is compiled in."""
    text = Path(cython_api.get_include(), "rkhs_fast", "cython_api.pxd").read_text()
    blocks = [" ".join(block.split()) for block in re.sub("#.*", "", text).split("cdef ")[1:]]
    constants = re.findall(r"\b(?!API_VERSION)\w+ = \d+", " ".join(blocks))
    return constants + [block for block in blocks if not block.startswith("enum")]


X = (np.arange(24).reshape(12, 2) ** 2 % 29) / 8
y, LABELS = X[:, 0] * X[:, 1] / 4 - X[:, 0], np.array(list("abc") * 4)
Y, SIGNS, Q = np.c_[y, X[:, 1]], np.where(LABELS == "a", 1.0, -1.0), X[:2] + 0.25
KERNEL, WEIGHT = rf.Gaussian(1.5), np.arange(12) % 4
#: Without noise a tuned fit is so ill-conditioned that its answers depend on the CPU.
NOISY = Y + np.c_[WEIGHT, WEIGHT % 2] / 4
FRAME = pd.DataFrame(X, columns=["u", "v"])
NESTED = 2 * rf.Matern([1.0, 2.0]) + rf.Periodic(period=3.0).on([0]) * rf.Linear().on([1]) + 0.5


def squared_error(f, y):
    return (f - y) ** 2, 2 * (f - y), np.full(f.shape, 2.0)


def estimators():
    options, bars = {"kernel": KERNEL, "reg": 0.01}, ["predict(Q)", "predict(Q, return_std=True)"]
    for name, estimator in {
        "auto": KernelRegressor(),
        "exact": KernelRegressor(**options),
        "units": KernelRegressor(**options, n_units=3, learn_scale=True),
        "auto-units": KernelRegressor(n_units=3),
    }.items():
        yield f"regressor-{name}", estimator.fit(X, NOISY[:, 0]), bars
    for name, estimator in {
        "outputs": KernelRegressor(**options),
        "outputs-auto": KernelRegressor(),
        "outputs-units": KernelRegressor(**options, n_units=3),
        "outputs-auto-units": KernelRegressor(n_units=3),
    }.items():
        yield f"regressor-{name}", estimator.fit(X, NOISY), bars
    for name, loss in [("quantile", losses.Quantile(0.8)), ("poisson", losses.Poisson())]:
        yield f"regressor-{name}", KernelRegressor(**options, loss=loss).fit(X, y**2), bars[:1]
    yield "regressor-weighted", KernelRegressor(NESTED).fit(X, y, WEIGHT), bars
    fitted = KernelRegressor(**options).fit(FRAME, y)
    yield "regressor-frame", fitted, ["predict(FRAME[:2], return_std=True)"]
    rows = sparse.csr_matrix(X)
    yield "regressor-sparse", KernelRegressor(**options).fit(rows, y), bars
    for name, settings, labels in [
        ("binary", {"loss": "logistic"}, SIGNS > 0),
        ("binary-square", {}, SIGNS > 0),
        ("binary-hinge", {"loss": "hinge"}, SIGNS > 0),
        ("binary-softmax", {"loss": "softmax"}, SIGNS > 0),
        ("auto", {"kernel": None, "reg": "auto"}, LABELS),
        ("logistic", {"loss": "logistic"}, LABELS),
        ("square-units", {"n_units": 3}, LABELS),
        ("ovr", {"class_weight": "balanced"}, LABELS),
        ("ovo", {"loss": "hinge", "multi_class": "ovo"}, LABELS),
        ("softmax", {"loss": "softmax"}, LABELS),
        ("units", {"loss": "logistic", "n_units": 3}, LABELS),
    ]:
        fitted = KernelClassifier(**options | settings).fit(X, labels)
        calls = ["predict", "decision_function", "predict_proba", "predict_log_proba"]
        yield f"classifier-{name}", fitted, [f"{c}(Q)" for c in calls if hasattr(fitted, c)]
    for name in ("linear", "rbf", "laplacian", "poly", "cosine", "chi2"):
        yield f"ridge-{name}", KernelRidge(kernel=name, gamma=0.5).fit(X, y), ["predict(Q)"]
    yield "ridge-alphas", KernelRidge([0.1, 1.0], kernel=KERNEL).fit(X, Y), ["predict(Q)"]
    fitted = KernelRidge(kernel="precomputed").fit(X @ X.T, y)
    yield "ridge-precomputed", fitted, ["predict(Q @ X.T)"]
    for name, features in {
        "pivoted": KernelFeatures(n_units=3),
        "kmeans": KernelFeatures(KERNEL, n_units=3, centers="kmeans"),
        "given": KernelFeatures(KERNEL, centers=X[:3]),
    }.items():
        yield f"features-{name}", features.fit(X), ["transform(Q)", "get_feature_names_out()"]
    calls = [*bars, "predict(Q, return_cov=True)[1]", "log_marginal_likelihood(it.kernel_.theta)"]
    for name, kernel, target in [
        ("native", 1.0 * RBF([1.0, 1.0]) + WhiteKernel(0.1, "fixed"), y),
        ("outputs", RBF(1.0, "fixed"), Y),
        ("foreign", Matern(1.0, "fixed", nu=0.8), y),
    ]:
        fitted = GaussianProcessRegressor(kernel, alpha=0.01, normalize_y=True).fit(X, target)
        yield f"gp-regressor-{name}", fitted, calls


def processes():
    calls = ["predict(Q)", "std(Q)", "covariance(Q)", "kernel(Q)", "model.predict(Q)"]
    for route, n_units in [("exact", None), ("units", 4)]:
        options = {"n_units": n_units, "noise": 0.1 + WEIGHT / 8, "intercept": False}
        for name, gp in {
            "learned": (learned := rf.fit_gp(X, NOISY[:, 0], n_units=n_units)),
            "outputs": rf.fit_gp(X, NOISY * [1, 100], n_units=n_units),
            "noise": rf.fit_gp(FRAME, y, NESTED, learn=False, **options),
            "updated": learned.updated(Q + 0.5, y[:2], noise=0.3),
        }.items():
            # Only an exact update has one right answer.
            update = "updated(Q, it.predict(Q) + 1, noise=0.2)"
            more = [] if n_units else [f"{update}.{c}" for c in ("predict(Q)", "std(Q)")]
            yield f"GaussianProcess-{route}-{name}", gp, calls + more


def models():
    calls, options = ["predict(Q)", "rkhs_norm()", "info.reg"], {"reg": 0.01, "intercept": True}
    for name, model in {
        "exact": (exact := rf.fit_exact(X, y, KERNEL, **options)),
        "float32": exact.astype("float32"),
        "nested": rf.fit_units(FRAME, Y, NESTED, n_units=3, **options),
        "regs": rf.fit_exact(X, Y, KERNEL, reg=[0.01, 0.1]),
        "sparse": rf.fit_exact(sparse.csr_array(X), SIGNS, KERNEL, loss="hinge", **options),
    }.items():
        rounded = ["predict(Q).astype(float).round(3)"]  # the last bits depend on the CPU
        yield f"KernelModel-{name}", model, rounded if name == "float32" else calls


def objects():
    """A name, an object, and calls of it whose results must last, as its attributes must."""
    yield from estimators()
    yield from processes()
    yield from models()
    for kernel in [
        rf.Gaussian([1.0, 2.0]),
        rf.Exponential(2.0),
        rf.Matern(2.0, nu=2.5),
        rf.InverseMultiquadric(2.0, offset=0.5, power=1.5),
        rf.LaplacianL1(2.0),
        rf.Linear(2.0),
        rf.Polynomial(2.0, degree=2, offset=0.5),
        rf.CustomKernel(np.inner),
        rf.Periodic([1.0, 2.0], period=[3.0, 4.0]),
        rf.Constant(0.5),
        2 * KERNEL,
        NESTED,
        KERNEL * rf.Linear(),
        KERNEL.on([1]),
        rf.Transformed(KERNEL, [[1.0], [-0.5]]),
    ]:
        yield type(kernel).__name__, kernel, ["__call__(Q, X[:3])"]
    for loss, target in [
        (losses.Square(), "y"),
        (losses.Absolute(), "y"),
        (losses.Huber(0.3), "y"),
        (losses.EpsilonInsensitive(0.3), "y"),
        (losses.Quantile(0.8), "y"),
        (losses.Poisson(), "WEIGHT"),
        (losses.CustomLoss(squared_error), "y"),
        (losses.Hinge(), "SIGNS"),
        (losses.Logistic(), "SIGNS"),
        (losses.Softmax(), "np.eye(2)[WEIGHT % 2]"),
    ]:
        value = f"rf.UnitObjective(X, {target}, KERNEL, reg=0.1, loss=it)"
        weights = "Q" if loss == losses.Softmax() else "Q[0]"
        yield type(loss).__name__, loss, [f"({value}.value({weights}, Q))"]

    model = rf.fit_units(X, y, KERNEL, reg=0.01, n_units=3, intercept=True)
    yield "KernelModel", model, ["predict(Q)", "predict_gradient(Q)", "rkhs_norm()"]
    yield "FitInfo", model.info, []
    yield "Certificate", rf.certify(model, X, y), []
    E = rf.UnitObjective(X, y, KERNEL, reg=0.01, sample_weight=WEIGHT)
    calls = ["value(Q[0], Q)", "value_and_grad(Q[0], Q).d_centers", "solve(Q).predict(Q)"]
    yield "UnitObjective", E, calls
    every = ("weights", "centers", "intercept", "length_scale")
    yield "Evaluation", E.value_and_grad(Q[0], Q, wrt=every), []
    M = rf.factorize(X, KERNEL, noise=0.1)
    M.variance(Q)  # which fills its caches
    calls = ["solve(y)", "logdet()", "variance(Q)", "covariance(Q)", "log_likelihood(y)"]
    yield "Factorization", M, [*calls, "extended(Q).logdet()"]
    more = rf.factorize(X[:9], NESTED, noise=0.1).extended(X[9:], noise=[0.2, 0.3, 0.4])
    yield "Factorization-extended", more, [*calls, "log_likelihood_and_grad(y).d_parameters"]
    yield "Likelihood", M.log_likelihood_and_grad(y), []
    yield "KernelGradients", rf.matvec_vjp(NESTED, Q, X, y, Q[0]), []
    tuning = rf.tune(X, y)
    yield "Tuning", tuning, ["kernel(Q)", "([trial.score for trial in it.trials])"]
    yield "Trial", tuning.trials[0], ["kernel(Q)"]
    for name, centers in [("exact", None), ("centers", X[:4])]:
        path = rf.reg_path(
            X, y, KERNEL, [0.01, 0.1], centers=centers, sample_weight=WEIGHT, intercept=True
        )
        calls = [f"model({reg}).predict(Q)" for reg in ("", 0.5, 1e-10)]
        yield f"RegPath-{name}", path, calls

    calls = ["excess(4)", "rkhs_distance(4)", "sup_distance(4)", "units_for(0.5)"]
    yield "Rate", bounds.rate(X, y, KERNEL, reg=0.1), calls
    continuity = bounds.modulus_of_continuity(X, y, KERNEL, reg=0.1, norm=2.0)
    yield "Modulus", continuity, ["__call__(0.5)"]
    convexity = bounds.modulus_of_convexity(0.1)
    yield "GeneralRate", bounds.general_rate(continuity, convexity, variation=3, norm=2), calls
    yield "Condition", bounds.condition(X, KERNEL, reg=0.1), ["reg_for(10)"]
    yield "SolutionBounds", bounds.solution_bounds(X, y, KERNEL, reg=0.1), []
    calls = ["effective_dimension(0.1)", "eigenfunctions(2).predict(Q)"]
    yield "MercerSpectrum", theory.mercer_spectrum(X, KERNEL), calls


def attributes():
    """The public names of new objects, among them those that their classes do not show."""
    states = []
    rf.fit_exact(X, y, KERNEL, reg=0.1, callback=states.append)
    return {name: data_of(value) for name, value, _ in [*objects(), ("State", states[0], [])]}


def data_of(value):
    return [name for name in public(value) if not inspect.isroutine(getattr(value, name, len))]


def evaluate(expression, it):
    """An attribute or a call of `it`, or else an expression in brackets, as plain data."""
    value = eval(expression if expression[0] == "(" else f"it.{expression}", globals() | {"it": it})
    return np.asarray(value.toarray() if sparse.issparse(value) else value).tolist()


def plain_results(it, calls):
    results = {}
    for expression in [*calls, *data_of(it)]:
        value = evaluate(expression, it)
        if expression in calls or value is None or np.asarray(value).dtype != object:
            results[expression] = value
    return results


def write(path, table):
    lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in table.items()]
    with path.open("x") as file:
        file.write("{\n" + ",\n".join(lines) + "\n}\n")


def write_files(path, made):
    """What `save` writes for each object that it accepts, packed together."""
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED) as packed:
        for name, it, _ in made:
            if hasattr(it, "save") and name not in ("ridge-cosine", "ridge-chi2"):
                it.save(file := io.BytesIO())
                packed.writestr(f"{name}.npz", file.getvalue())


def record(folder):
    made = list(objects())
    # Each is pickled apart, so that one which no longer opens does not hide the others.
    pickles = {name: pickle.dumps(it, protocol=4) for name, it, _ in made}
    with (folder / "objects.pickle").open("xb") as file:
        pickle.dump(pickles, file, protocol=4)
    write_files(folder / "files.zip", made)
    write(folder / "objects.json", {name: plain_results(it, calls) for name, it, calls in made})
    write(folder / "attributes.json", attributes())
    write(folder / "api.json", describe())


if __name__ == "__main__":
    # A pickle must find this module's functions under the name that the tests import it by.
    importlib.import_module("released").record(Path(sys.argv[1]))

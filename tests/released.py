"""What a release promises, as data. ``python released.py FOLDER`` records the installed version.

The files in ``fixtures/v1`` come from version 0.1.0, and are never recorded again.
"""

import dataclasses
import importlib
import inspect
import json
import pickle
import re
import sys
from pathlib import Path

import numpy as np
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast import bounds, cython_api, losses, theory
from rkhs_fast.sklearn import KernelClassifier, KernelFeatures, KernelRegressor, KernelRidge

MODULES = ["", ".kernels", ".losses", ".bounds", ".theory", ".plot", ".sklearn", ".cython_api"]
#: Public, though not in their module's ``__all__``.
UNLISTED = {"": ["__version__"], ".sklearn": ["PairwiseKernel"], ".cython_api": ["get_include"]}
#: Only the library makes these, from its private objects.
NO_CONSTRUCTOR = (rf.Factorization, rf.RegPath, rf.State, theory.MercerSpectrum)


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


def estimators():
    options = {"kernel": KERNEL, "reg": 0.01}
    for name, estimator in {
        "auto": KernelRegressor(),
        "exact": KernelRegressor(**options),
        "units": KernelRegressor(**options, n_units=3, learn_scale=True),
        "quantile": KernelRegressor(**options, loss=losses.Quantile(0.8)),
    }.items():
        yield f"regressor-{name}", estimator.fit(X, y), ["predict(Q)"]
    yield "regressor-outputs", KernelRegressor(**options).fit(X, Y), ["predict(Q)"]
    rows = sparse.csr_matrix(X)
    yield "regressor-sparse", KernelRegressor(**options).fit(rows, y), ["predict(Q)"]
    for name, settings, labels in [
        ("binary", {"loss": "logistic"}, SIGNS > 0),
        ("ovr", {"class_weight": "balanced"}, LABELS),
        ("ovo", {"loss": "hinge", "multi_class": "ovo"}, LABELS),
        ("softmax", {"loss": "softmax"}, LABELS),
        ("units", {"loss": "logistic", "n_units": 3}, LABELS),
    ]:
        fitted = KernelClassifier(**options, **settings).fit(X, labels)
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


def objects():
    """A name, an object, and calls of it whose results must last, as its attributes must."""
    yield from estimators()
    for kernel in [
        rf.Gaussian([1.0, 2.0]),
        rf.Exponential(2.0),
        rf.Matern(2.0, nu=2.5),
        rf.InverseMultiquadric(2.0, offset=0.5, power=1.5),
        rf.LaplacianL1(2.0),
        rf.Linear(2.0),
        rf.Polynomial(2.0, degree=2, offset=0.5),
        rf.CustomKernel(np.inner),
    ]:
        yield type(kernel).__name__, kernel, ["__call__(Q, X[:3])"]
    for loss, target in [
        (losses.Square(), "y"),
        (losses.Absolute(), "y"),
        (losses.Huber(0.3), "y"),
        (losses.EpsilonInsensitive(0.3), "y"),
        (losses.Quantile(0.8), "y"),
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
    yield "Factorization", M, ["solve(y)", "logdet()", "variance(Q)"]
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
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record(folder):
    made = list(objects())
    # Each is pickled apart, so that one which no longer opens does not hide the others.
    pickles = {name: pickle.dumps(it, protocol=4) for name, it, _ in made}
    (folder / "objects.pickle").write_bytes(pickle.dumps(pickles, protocol=4))
    write(folder / "objects.json", {name: plain_results(it, calls) for name, it, calls in made})
    write(folder / "attributes.json", attributes())
    write(folder / "api.json", describe())


if __name__ == "__main__":
    record(Path(sys.argv[1]))

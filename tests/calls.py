"""Every public computation behind one signature, so that a test can be applied to them all."""

import contextlib
import inspect
import io
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest
import reference

import rkhs_fast as rf

#: One loss of each kind: quadratic, smooth, coupled, kinked on signs and kinked on values.
LOSSES = ["square", "logistic", "softmax", "hinge", rf.losses.EpsilonInsensitive(0.15)]


@dataclass(frozen=True)
class Call:
    """A function of some of the arguments that `case` makes."""

    function: Callable
    loss: object = "square"

    @property
    def parameters(self):
        return set(inspect.signature(self.function).parameters)

    def case(self, m=24, d=2, n=5, k=None, seed=0):
        """Arguments whose points stay exact in float32, and when shifted by 1e9."""
        rng = np.random.default_rng(seed)
        X, y = reference.make_data(rng, m, d, self.loss, k)
        X, y = np.round(X * 2**12) / 2**12, np.round(y * 2**12) / 2**12
        return {
            "kernel": rf.Gaussian(1.0),
            "X": X,
            "y": y,
            "centers": np.round(rng.normal(size=(n, d)) * 2**12) / 2**12,
            "weights": rng.integers(-8, 9, size=(n, *y.shape[1:])) / 8,
            "n_units": n,
            "reg": 1e-2,
            "sample_weight": None,
            "intercept": False,
            "loss": self.loss,
        }

    def __call__(self, case, **changes):
        return self.function(**{name: (case | changes)[name] for name in self.parameters})

    def numbers(self, case, **changes):
        """The result as a vector. For a model, E and its predictions at the case's centres."""
        result = self(case, **changes)
        if isinstance(result, rf.KernelModel):
            result = result.info.objective, result.predict((case | changes)["centers"])
        parts = result if isinstance(result, tuple) else [result]
        return np.concatenate([np.ravel(part) for part in parts])


def gram(kernel, X, centers):
    return rf.gram(kernel, X, centers)


def matvec(kernel, X, centers, weights):
    return rf.matvec(kernel, X, centers, weights)


def nested(kernel, X, centers, weights):
    return rf.matvec(rf.Amplified(kernel, 2) + kernel * kernel, X, centers, weights)


def matvec_vjp(kernel, X, centers, weights):
    G = rf.matvec(kernel, X, centers, weights)
    return rf.matvec_vjp(kernel, X, centers, weights, G).d_parameters.sum()


def predict(kernel, X, centers, weights):
    return rf.KernelModel(kernel, centers, weights).predict(X)


def predict_gradient(kernel, X, centers, weights):
    return rf.KernelModel(kernel, centers, weights).predict_gradient(X)


def rkhs_norm(kernel, centers, weights):
    return rf.KernelModel(kernel, centers, weights).rkhs_norm()


def compress(kernel, centers, weights):
    model = rf.KernelModel(kernel, centers, weights)
    return rf.compress(model, max(1, model.n_units // 2)).rkhs_distance(model)


def factorize(kernel, X, y, centers):
    factor = rf.factorize(X, kernel, noise=0.25)
    return factor.solve(y), factor.logdet(), factor.variance(centers)


def process(kernel, X, y, intercept):
    gp = rf.fit_gp(X, y, kernel, noise=0.25, learn=False, intercept=intercept)
    rows = gp.model.centers[:5]
    return gp.log_likelihood, np.ptp(gp.predict(rows), axis=0), gp.std(rows), gp.covariance(rows)


def objective(kernel, X, y, centers, weights, reg, loss, sample_weight):
    E = rf.UnitObjective(X, y, kernel, reg=reg, loss=loss, sample_weight=sample_weight)
    custom = isinstance(kernel, rf.CustomKernel)
    wrt = ["weights", "intercept"] + ([] if custom else ["centers", "length_scale"])
    result = E.value_and_grad(weights, centers, wrt=wrt)
    return result.value, *(getattr(result, f"d_{name}") for name in wrt)


def certify(kernel, X, y, centers, weights, reg, loss, sample_weight, intercept):
    model = rf.KernelModel(kernel, centers, weights)
    proof = rf.certify(
        model, X, y, reg=reg, loss=loss, sample_weight=sample_weight, intercept=intercept
    )
    return proof.objective, proof.excess


def rate(kernel, X, y, reg, loss, sample_weight, intercept):
    return rf.bounds.rate(
        X, y, kernel, reg=reg, loss=loss, sample_weight=sample_weight, intercept=intercept
    ).excess([1, 10])


def loo_error(kernel, X, y, sample_weight, intercept):
    regs = [1e-3, 0.1]
    return rf.reg_path(
        X, y, kernel, regs, sample_weight=sample_weight, intercept=intercept
    ).loo_error


def auto_reg(kernel, X, y, sample_weight, intercept):
    problem = {"reg": "auto", "sample_weight": sample_weight, "intercept": intercept}
    return rf.fit_exact(X, y, kernel, **problem)


def auto_reg_centers(kernel, X, y, centers, sample_weight, intercept):
    problem = {"reg": "auto", "sample_weight": sample_weight, "intercept": intercept}
    return rf.fit_units(X, y, kernel, centers=centers, move_centers=False, **problem)


def max_excess(kernel, X, y, reg, sample_weight, intercept):
    problem = {"reg": reg, "sample_weight": sample_weight, "intercept": intercept}
    return rf.fit_units(X, y, kernel, max_excess=1e-3, move_centers=False, **problem)


def condition(kernel, X, reg, sample_weight):
    return rf.bounds.condition(X, kernel, reg=reg, sample_weight=sample_weight).number


def solution_bounds(kernel, X, y, reg, sample_weight, intercept):
    problem = {"reg": reg, "sample_weight": sample_weight, "intercept": intercept}
    return rf.bounds.solution_bounds(X, y, kernel, **problem).variation


def continuity(kernel, X, y, reg, loss, sample_weight):
    problem = {"reg": reg, "loss": loss, "sample_weight": sample_weight}
    return rf.bounds.modulus_of_continuity(X, y, kernel, norm=1, **problem)(0.5)


def pointwise_distance(kernel, X, centers, reg, sample_weight):
    problem = {"reg": reg, "sample_weight": sample_weight}
    return rf.bounds.pointwise_distance(X, centers, kernel, excess=0.1, **problem)


def effective_dimension(kernel, X, reg, sample_weight):
    return rf.theory.effective_dimension(X, kernel, reg=reg, sample_weight=sample_weight)


def kernel_distance(kernel, X, centers):
    return rf.theory.kernel_distance(kernel, X, centers)


def uniform_bound(kernel, X, centers, weights):
    return rf.theory.uniform_bound(rf.KernelModel(kernel, centers, weights), X)


def exact(**options):
    def fit(kernel, X, y, reg, loss, sample_weight, intercept):
        problem = {"reg": reg, "loss": loss, "sample_weight": sample_weight, "intercept": intercept}
        return rf.fit_exact(X, y, kernel, **problem, **options)

    return fit


def units(**options):
    def fit(kernel, X, y, n_units, reg, loss, sample_weight, intercept):
        problem = {"reg": reg, "loss": loss, "sample_weight": sample_weight, "intercept": intercept}
        return rf.fit_units(X, y, kernel, n_units=n_units, **problem, **options)

    return fit


def given_centers(kernel, X, y, centers, reg, loss, sample_weight, intercept):
    problem = {"reg": reg, "loss": loss, "sample_weight": sample_weight, "intercept": intercept}
    return rf.fit_units(X, y, kernel, centers=centers, move_centers=False, **problem)


def objective_solve(kernel, X, y, centers, reg, loss, sample_weight, intercept):
    E = rf.UnitObjective(X, y, kernel, reg=reg, loss=loss, sample_weight=sample_weight)
    return E.solve(centers, intercept=intercept)


def exact_path(kernel, X, y, reg, sample_weight, intercept):
    path = rf.reg_path(X, y, kernel, [1.0], sample_weight=sample_weight, intercept=intercept)
    return path.model(reg)


def centers_path(kernel, X, y, centers, reg, sample_weight, intercept):
    problem = {"centers": centers, "sample_weight": sample_weight, "intercept": intercept}
    return rf.reg_path(X, y, kernel, [1.0], **problem).model(reg)


def _by_loss(name, function, losses=LOSSES):
    return {f"{name}-{reference.name_of(loss)}": Call(function, loss) for loss in losses}


def _plain(*functions):
    return {function.__name__: Call(function) for function in functions}


EVALUATIONS = _plain(gram, matvec, nested, predict, predict_gradient)
EXACT = _by_loss("exact", exact()) | {"exact-cg": Call(exact(solver="cg"))} | _plain(exact_path)
GIVEN = _by_loss("given", given_centers) | _plain(objective_solve, centers_path)
CHOSEN = _by_loss("chosen", units(move_centers=False), ["square", "hinge"]) | {
    method: Call(units(move_centers=False, centers=method))
    for method in ("uniform", "pivoted", "kmeans")
}
MOVING = _by_loss("moving", units(tol=0.03), ["square", "logistic", "hinge"]) | {
    "learn_scale": Call(units(tol=0.03, learn_scale=True))
}
FITS = EXACT | GIVEN | CHOSEN | MOVING
CALLS = (
    EVALUATIONS
    | FITS
    | _plain(matvec_vjp)
    | _plain(rkhs_norm, compress, factorize, process, loo_error)
    | _by_loss("objective", objective, ["square", "hinge"])
    | _by_loss("certify", certify, ["square", "logistic", "hinge"])
    | _by_loss("rate", rate, ["square", "hinge"])
    | _by_loss("max_norm", exact(max_norm=0.5), ["square", "logistic"])
    | _plain(auto_reg, auto_reg_centers, max_excess)
    | _plain(condition, solution_bounds, continuity, pointwise_distance)
    | _plain(effective_dimension, kernel_distance, uniform_bound)
)


def each(calls=CALLS, *, taking=(), losses=None, but=()):
    """Parametrise a test's `call` over those of the calls that take these arguments and losses."""
    assert set(but) <= set(CALLS)
    chosen = {
        name: call
        for name, call in calls.items()
        if set(taking) <= call.parameters
        and (losses is None or reference.name_of(call.loss) in losses)
        and name not in but
    }
    return pytest.mark.parametrize("call", chosen.values(), ids=chosen)


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc or fork")


def python(code, **environment):
    """Run code in a new interpreter, which can import this module."""
    path = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.getenv("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path} | environment
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def shown(name):
    """The rest of the line of `show_config` that starts with this name."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        rf.show_config()
    return dict(line.split(": ", 1) for line in output.getvalue().splitlines())[name]


def threads_in_use():
    return int(shown("threads"))


def memory_available():
    """In bytes, to three digits."""
    return round(1e9 * float(shown("memory").split()[0]))


def diagonal(kernel, X):
    """K(x, x) for each row, as the library computes it without the rest of K."""
    model = rf.KernelModel(kernel, X, np.ones(X.shape[0]))
    return (rf.theory.uniform_bound(model, X) / model.rkhs_norm()) ** 2

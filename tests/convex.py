"""E's minimum over the span of some centres, by a general convex solver. For small cases only.

It shares no code with the package. With the rows as centres, this is the exact optimum.
"""

import warnings
from typing import NamedTuple

import numpy as np
import pytest
import reference

cp = pytest.importorskip("cvxpy")  # whose solvers lag behind new versions of Python


class Optimum(NamedTuple):
    objective: float  # E at the weights and intercept, so never below the true minimum
    weights: np.ndarray
    intercept: np.ndarray


def minimum(K_rows_by_centers, K_centers, y, loss, reg, p=None, intercept=False, max_norm=None):
    """The least E, to about 1e-8. `p` is any multiple of the rows' weights."""
    return solve(K_rows_by_centers, K_centers, y, loss, reg, p, intercept, max_norm).objective


def solve(K_rows_by_centers, K_centers, y, loss, reg, p=None, intercept=False, max_norm=None):
    y = np.asarray(y, dtype=np.float64)
    Y, p = y.reshape(len(y), -1), reference.shares(len(y), p)
    values, vectors = np.linalg.eigh(K_centers)
    kept = values > 1e-14 * values.max()
    to_weights = vectors[:, kept] / np.sqrt(values[kept])
    F = K_rows_by_centers @ to_weights

    v, b = cp.Variable((F.shape[1], Y.shape[1])), cp.Variable((1, Y.shape[1]))
    f = F @ v + np.ones((len(Y), 1)) @ b
    constraints = [] if intercept else [b == 0]
    if reference.name_of(loss) == "softmax":
        constraints.append(cp.sum(b) == 0)
    if max_norm is not None:
        constraints.append(cp.norm(v, "fro") <= max_norm)
    problem = cp.Problem(cp.Minimize(p @ _loss(loss, f, Y) + reg * cp.sum_squares(v)), constraints)
    with warnings.catch_warnings():  # these tolerances are not always reached
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)

    v, b = v.value, b.value[0] * intercept
    if max_norm is not None:
        v = v * max_norm / max(np.linalg.norm(v), max_norm)
    objective = p @ reference.loss(loss, F @ v + b, Y) + reg * np.sum(v**2)
    return Optimum(
        float(objective), (to_weights @ v).reshape(-1, *y.shape[1:]), b.reshape(y.shape[1:])
    )


def _loss(loss, f, y):
    r = y - f
    match reference.name_of(loss):
        case "square":
            values = cp.square(r)
        case "absolute":
            values = cp.abs(r)
        case "hinge":
            values = cp.pos(1 - cp.multiply(y, f))
        case "logistic":
            values = cp.logistic(-cp.multiply(y, f))
        case "softmax":
            return cp.log_sum_exp(f, axis=1) - cp.sum(cp.multiply(y, f), axis=1)
        case "poisson":
            values = cp.exp(f) - cp.multiply(y, f)
        case "huber":
            values = cp.huber(r, loss.delta)
        case "epsiloninsensitive":
            values = cp.pos(cp.abs(r) - loss.epsilon)
        case "quantile":
            values = cp.maximum(loss.level * r, (loss.level - 1) * r)
    return cp.sum(values, axis=1)

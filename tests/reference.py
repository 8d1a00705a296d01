"""A slow, plain statement of the maths, in float64. It shares no code with the package.

Kernels and losses are read only for their class names and parameters.
"""

import dataclasses
import itertools

import numpy as np
import pytest
from scipy import linalg, sparse, special, stats

import rkhs_fast as rf

KERNELS = [
    rf.Gaussian(1.3),
    rf.Exponential(1.7),
    rf.Matern(1.4, nu=1.5),
    rf.Matern(1.2, nu=2.5),
    rf.InverseMultiquadric(1.1, offset=0.8, power=0.7),
    rf.LaplacianL1(2.5),
    rf.Polynomial(2.0, degree=3, offset=0.9),
    rf.Linear(1.5),
]

#: These take two or more features.
NESTED = [
    0.5 * rf.Gaussian(1.3) + rf.Linear(2.0).on([1]) * rf.Periodic(1.2, period=2.5).on([0]) + 0.3,
    rf.Matern(1.5) * rf.Transformed(rf.Exponential(2.0), [[1.0, 0.3], [-0.4, 0.8]]).on([1, 0]),
]

LOSSES = [
    "square",
    "absolute",
    "hinge",
    "logistic",
    "softmax",
    rf.losses.Huber(0.4),
    rf.losses.EpsilonInsensitive(0.15),
    rf.losses.Quantile(0.7),
]


def name_of(thing):
    """The lower-case name of a kernel or loss, which also serves as a test's id."""
    return thing if isinstance(thing, str) else type(thing).__name__.lower()


def _dense(X):
    return np.asarray(X.toarray() if sparse.issparse(X) else X, dtype=np.float64)


def on_sphere(X):
    east, north = np.radians(X).T
    return np.c_[np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)]


def monomials(X, degree):
    """The monomials up to this degree, as columns."""
    powers = (
        itertools.combinations_with_replacement(range(X.shape[1]), n) for n in range(degree + 1)
    )
    return np.column_stack([X[:, list(own)].prod(axis=1) for own in itertools.chain(*powers)])


def kriging(kernel, X, y, noise, degree, Q):
    """Universal kriging's mean and covariance at Q, and the restricted log likelihood."""
    K, H = gram(kernel, X) + noise * np.eye(len(X)), monomials(X, degree)
    right = np.vstack([gram(kernel, X, Q), monomials(Q, degree).T])
    weights = np.linalg.solve(np.block([[K, H], [H.T, 0 * H.T @ H]]), right)
    C = linalg.null_space(H.T)
    evidence = stats.multivariate_normal(cov=C.T @ K @ C).logpdf((C.T @ y).T).sum()
    return weights[: len(X)].T @ y, gram(kernel, Q) - right.T @ weights, evidence


def gram(kernel, X, Z=None):
    """K(X, Z) from direct differences, taken before they are scaled."""
    Z = X if Z is None else Z
    name = name_of(kernel)
    if name == "customkernel":
        return np.asarray(kernel.function(np.asarray(X), np.asarray(Z)), dtype=np.float64)
    if name == "sum":
        return gram(kernel.k1, X, Z) + gram(kernel.k2, X, Z)
    if name == "product":
        return gram(kernel.k1, X, Z) * gram(kernel.k2, X, Z)
    if name == "amplified":
        return kernel.amplitude * gram(kernel.kernel, X, Z)
    X, Z = _dense(X), _dense(Z)
    if name == "restricted":
        return gram(kernel.kernel, X[:, kernel.features], Z[:, kernel.features])
    if name == "transformed":
        # Not BLAS, which may round two equal rows differently.
        X, Z = ((A[:, :, None] * kernel.matrix).sum(axis=1) for A in (X, Z))
        return gram(kernel.kernel, X, Z)
    if name == "spherical":
        return gram(kernel.kernel, on_sphere(X), on_sphere(Z))
    if name in ("polyharmonic", "multiquadric"):
        r = np.linalg.norm((X[:, None] - Z[None]) / kernel.length_scale, axis=2)
        if name == "multiquadric":
            return -np.sqrt(1 + r**2)
        values = r**kernel.order if kernel.order % 2 else special.xlogy(r**kernel.order, r)
        return (-1) ** (kernel.order // 2 + 1) * values
    if name == "constant":
        return np.full((len(X), len(Z)), kernel.value)
    scale = np.asarray(kernel.length_scale)
    if name == "periodic":
        sines = np.sin(np.pi * (X[:, None, :] - Z[None, :, :]) / kernel.period)
        return np.exp(-2 * ((sines / scale) ** 2).sum(axis=2))
    if name == "linear":
        origin = np.asarray(kernel.origin or 0.0)
        return ((X - origin) / scale) @ ((Z - origin) / scale).T
    if name == "polynomial":
        return (kernel.offset + (X / scale) @ (Z / scale).T) ** kernel.degree
    gaps = np.abs(X[:, None, :] - Z[None, :, :]) / scale
    if name == "laplacianl1":
        return np.exp(-gaps.sum(axis=2))
    r = np.sqrt((gaps**2).sum(axis=2))
    if name == "gaussian":
        return np.exp(-(r**2) / 2)
    if name == "exponential":
        return np.exp(-r)
    if name == "inversemultiquadric":
        return (kernel.offset**2 + r**2) ** -kernel.power
    assert name == "matern"
    s = np.sqrt(2 * kernel.nu) * r
    return {0.5: 1, 1.5: 1 + s, 2.5: 1 + s + s**2 / 3}[kernel.nu] * np.exp(-s)


def random_kernel(rng, d, depth):
    """Any nesting of the built-in kernels on d features, at most `depth` levels deep."""

    def lengths():
        return np.sqrt(d) * rng.uniform(1, 2, d if rng.random() < 0.5 else None)

    def part(d=d):
        return random_kernel(rng, d, depth - 1 - (rng.random() < 0.2))

    leaves = [
        lambda: rf.Constant(rng.uniform(0.5, 2)),
        lambda: rf.Periodic(lengths(), period=2 * lengths()),
        *(lambda k=k: dataclasses.replace(k, length_scale=lengths()) for k in KERNELS),
    ]
    r = int(rng.integers(1, d + 2))
    nodes = [
        lambda: part() + part(),
        lambda: part() * part(),
        lambda: rng.uniform(0.5, 2) * part(),
        lambda: part(r).on(rng.integers(0, d, r)),
        lambda: rf.Transformed(part(r), rng.normal(size=(d, r)) / np.sqrt(d)),
    ]
    choices = nodes + nodes[:2] if depth > 0 else leaves
    return choices[rng.integers(len(choices))]()


def _loss(loss, f, y):
    """V for each row, summed over the outputs: shape (m,)."""
    f, y = (np.asarray(a, dtype=np.float64).reshape(len(a), -1) for a in (f, y))
    r = y - f
    match name_of(loss):
        case "square":
            values = r**2
        case "absolute":
            values = np.abs(r)
        case "hinge":
            values = np.maximum(1 - y * f, 0)
        case "logistic":
            values = np.logaddexp(0, -y * f)
        case "softmax":
            return special.logsumexp(f, axis=1) - (y * f).sum(axis=1)
        case "poisson":
            values = np.exp(f) - y * f
        case "huber":
            delta = loss.delta
            values = np.where(np.abs(r) <= delta, r**2, 2 * delta * np.abs(r) - delta**2)
        case "epsiloninsensitive":
            values = np.maximum(np.abs(r) - loss.epsilon, 0)
        case "quantile":
            values = np.maximum(loss.level * r, (loss.level - 1) * r)
    return values.sum(axis=1)


loss = _loss


def shares(m, sample_weight=None):
    """p: the sample weights, scaled to sum to one."""
    p = np.ones(m) if sample_weight is None else np.asarray(sample_weight, dtype=np.float64)
    return p / p.sum()


def objective(kernel, centers, weights, intercept, X, y, reg, loss="square", sample_weight=None):
    """E = sum_i p_i V(f(x_i) + b, y_i) + reg |f|^2."""
    weights = np.asarray(weights, dtype=np.float64)
    f = gram(kernel, X, centers) @ weights + intercept
    penalty = np.sum(weights * (gram(kernel, centers) @ weights))
    return shares(len(y), sample_weight) @ _loss(loss, f, y) + reg * penalty


def ridge(kernel, X, y, reg, centers=None, sample_weight=None, intercept=False):
    """The weights and intercept that minimise E for the square loss.

    Without `centers` there is a weight for every row of X, zero where its sample weight is.
    """
    y = np.asarray(y, dtype=np.float64)
    Y, p = y.reshape(len(y), -1), shares(len(y), sample_weight)
    if centers is None:
        weights, b = _exact_ridge(gram(kernel, X), Y, p, reg, intercept)
    else:
        weights, b = _unit_ridge(
            gram(kernel, X, centers), gram(kernel, centers), Y, p, reg, intercept
        )
    return weights.reshape((-1, *y.shape[1:])), b.reshape(y.shape[1:])[()]


def _exact_ridge(K, Y, p, reg, intercept):
    """(K + reg / p) c + b = y, with sum(c) = 0 if b is free."""
    kept = np.flatnonzero(p)
    m = len(kept)
    A, B = np.zeros((m + 1, m + 1)), np.zeros((m + 1, Y.shape[1]))
    A[:m, :m], B[:m] = K[np.ix_(kept, kept)] + np.diag(reg / p[kept]), Y[kept]
    if intercept:
        A[m, :m] = A[:m, m] = 1
    else:
        A[m, m] = 1
    solution = np.linalg.solve(A, B)
    weights = np.zeros(Y.shape)
    weights[kept] = solution[:m]
    return weights, solution[m]


def _unit_ridge(K_xc, K_cc, Y, p, reg, intercept):
    """Least squares on the features K_xc K_cc^(-1/2), with the penalty as extra rows."""
    values, vectors = np.linalg.eigh(K_cc)
    kept = values > 1e-13 * values.max()
    to_weights = vectors[:, kept] / np.sqrt(values[kept])
    n, root = kept.sum(), np.sqrt(p)[:, None]
    features = np.column_stack([K_xc @ to_weights, np.full(len(Y), float(intercept))])
    A = np.vstack([root * features, np.sqrt(reg) * np.eye(n, n + 1)])
    B = np.vstack([root * Y, np.zeros((n, Y.shape[1]))])
    solution = np.linalg.lstsq(A, B, rcond=None)[0]
    return to_weights @ solution[:n], solution[n] * intercept


def make_data(rng, m, d, loss="square", k=None):
    """Normal X, and a noisy smooth y that suits the loss: shape (m,), or (m, k) if k is given.

    For softmax y is one-hot, with 3 classes unless k is given.
    """
    name = name_of(loss)
    outputs = k or (3 if name == "softmax" else 1)
    X = rng.normal(size=(m, d))
    y = np.sin(X @ rng.normal(size=(d, outputs)) * 1.5 / np.sqrt(d)) + 0.2
    y += 0.2 * rng.normal(size=y.shape)
    if name == "softmax":
        return X, np.eye(outputs)[y.argmax(axis=1)]
    if name == "poisson":
        y = rng.poisson(np.exp(1 + y)).astype(np.float64)
    if name in ("hinge", "logistic"):
        y = np.where(y > 0, 1.0, -1.0)
    return X, y if k else y[:, 0]


def log_likelihood(kernel, X, y, noise):
    """Of the columns of y, each under N(0, K + diag(noise))."""
    M = gram(kernel, X) + np.diag(np.broadcast_to(noise, len(y)))
    Y = np.reshape(y, (len(y), -1))
    logdet = np.linalg.slogdet(2 * np.pi * M)[1]
    return -(np.sum(Y * np.linalg.solve(M, Y)) + Y.shape[1] * logdet) / 2


def process(kernel, X, y, noise, X_new, intercept, centers=None, earlier=(0, 0)):
    """A Gaussian process's mean and covariance at X_new, and its log likelihood.

    With centres, Titsias's approximation and his bound. With `earlier` = (m, n), the first m rows
    see only the first n centres.
    """
    Q, across = gram(kernel, X), gram(kernel, X_new, X)
    if centers is not None:
        L = np.linalg.cholesky(gram(kernel, centers))
        features, new = (np.linalg.solve(L, gram(kernel, centers, A)).T for A in (X, X_new))
        features[: earlier[0], earlier[1] :] = 0
        Q, across = features @ features.T, new @ features.T
    Y, noise = np.reshape(y, (len(y), -1)), np.full(len(y), noise)
    M = Q + np.diag(noise)
    inverse = np.linalg.inv(M)
    level = intercept * inverse.sum(axis=0) @ Y / inverse.sum()
    mean = level + across @ inverse @ (Y - level)
    left = 1 - across @ inverse.sum(axis=1)
    covariance = gram(kernel, X_new) - across @ inverse @ across.T
    covariance += intercept * np.outer(left, left) / inverse.sum()
    lost = np.sum((gram(kernel, X) - Q).diagonal() / noise)
    price = Y.shape[1] * (np.linalg.slogdet(2 * np.pi * M)[1] + lost)
    value = -(np.sum((Y - level) * (inverse @ (Y - level))) + price) / 2
    return mean.reshape(len(X_new), *np.shape(y)[1:]), covariance, value


def assert_slopes(rng, function, point, gradients, h=1e-6):
    for name, at in point.items():
        assert gradients[name].shape == at.shape
        direction = rng.normal(size=at.shape)
        ahead, behind = (function(**point | {name: at + s * direction}) for s in (h, -h))
        terms = gradients[name] * direction
        allowed = 1e-6 * np.abs(terms).sum() + 1e-8 * (1 + abs(ahead))
        assert terms.sum() == pytest.approx((ahead - behind) / (2 * h), abs=allowed), name

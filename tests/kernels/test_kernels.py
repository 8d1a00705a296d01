"""Kernels as values, and the errors for bad arguments."""

import dataclasses
import pickle

import numpy as np
import pandas as pd
import pytest
import reference
from scipy import sparse
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

import rkhs_fast as rf


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (rf.Gaussian([1, 2, 3]), gp.RBF([1, 2, 3])),
        (rf.Gaussian.from_gamma(0.3), lambda X, Z: pairwise.rbf_kernel(X, Z, 0.3)),
        (rf.Exponential(2), gp.Matern(2, nu=0.5)),
        *[(rf.Matern(2, nu=nu), gp.Matern(2, nu=nu)) for nu in (0.5, 1.5, 2.5)],
        (rf.InverseMultiquadric(2, power=2), gp.RationalQuadratic(1, alpha=2)),
        (rf.LaplacianL1(4), lambda X, Z: pairwise.laplacian_kernel(X, Z, 0.25)),
        (rf.Polynomial(2, degree=5), lambda X, Z: pairwise.polynomial_kernel(X, Z, 5, 0.25)),
        (rf.Linear(), pairwise.linear_kernel),
    ],
)
def test_conventions_are_scikit_learns(rng, ours, theirs):
    X, Z = rng.normal(size=(2, 6, 3))
    np.testing.assert_allclose(ours(X, Z), theirs(X, Z), rtol=1e-11)
    np.testing.assert_allclose(reference.gram(ours, X, Z), theirs(X, Z), rtol=1e-11)


@pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
def test_a_kernel_is_a_frozen_value(kernel):
    assert len({kernel, pickle.loads(pickle.dumps(kernel)), eval(repr(kernel), vars(rf))}) == 1
    assert kernel != dataclasses.replace(kernel, length_scale=9)
    with pytest.raises(dataclasses.FrozenInstanceError):
        kernel.length_scale = 2


def test_the_length_scale_is_copied():
    scale = np.array([1.0, 2.0])
    kernel = rf.Gaussian(scale)
    scale[0] = 5
    assert kernel == rf.Gaussian([1, 2]) != rf.Exponential([1, 2])


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: rf.Gaussian(0), ValueError, "length_scale must be positive"),
        (lambda: rf.Gaussian([1, -2]), ValueError, r"length_scale\[1\] is -2"),
        (lambda: rf.Gaussian(np.nan), ValueError, "length_scale is NaN"),
        (lambda: rf.Gaussian([[1, 2]]), ValueError, "a number or one per feature"),
        (lambda: rf.Gaussian([]), ValueError, "a number or one per feature"),
        (lambda: rf.Gaussian("wide"), TypeError, "length_scale must hold numbers"),
        (lambda: rf.Gaussian(None), TypeError, "length_scale must hold numbers, got None"),
        (lambda: rf.Gaussian.from_gamma(0), ValueError, "gamma must be greater than 0"),
        (lambda: rf.Matern(nu=2), ValueError, r"nu must be 0\.5, 1\.5 or 2\.5"),
        (lambda: rf.Matern(1.0, 2.5), TypeError, "positional"),
        (lambda: rf.InverseMultiquadric(offset=0), ValueError, "offset must be greater than 0"),
        (lambda: rf.InverseMultiquadric(power=-1), ValueError, "power must be greater than 0"),
        (lambda: rf.InverseMultiquadric(offset=1e-20), ValueError, "offset"),
        (lambda: rf.InverseMultiquadric(offset=0.01, power=100), ValueError, "offset"),
        (lambda: rf.Polynomial(degree=2.5), TypeError, "degree must be an integer"),
        (lambda: rf.Polynomial(degree=0), ValueError, "degree must be at least 1"),
        (lambda: rf.Polynomial(offset=-1), ValueError, "offset must be at least 0"),
        (lambda: rf.CustomKernel("rbf"), TypeError, "function must be callable"),
    ],
)
def test_bad_parameters(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        ([1.0, 2.0], ValueError, r"X must be 2-D.*X\.reshape\(-1, 1\)"),
        (np.ones((2, 2, 2)), ValueError, "X must be 2-D"),
        (np.ones((2, 0)), ValueError, "X has no features"),
        ([[1, 2], [3]], ValueError, "X is not a rectangular array"),
        ([[1, 2], [np.nan, 4]], ValueError, r"X\[1, 0\] is NaN"),
        ([[1, -np.inf]], ValueError, r"X\[0, 1\] is -infinity"),
        ([[1, None]], ValueError, r"X\[0, 1\] is NaN"),
        ([[1, 2j]], ValueError, r"X\[0, 1\] is complex"),
        ([["a", "b"]], TypeError, "X must hold numbers"),
        (None, TypeError, "X must hold numbers, got None"),
        (np.ma.masked_equal([[1, 2], [3, 4]], 4), ValueError, r"masked at X\[1, 1\]"),
        (pd.DataFrame({"a": [1, 2], "b": ["x", "y"]}), ValueError, r"X\[0, 1\] is 'x'"),
        (sparse.csc_array([[0, 0], [0, np.inf]]), ValueError, r"X\[1, 1\] is infinity"),
        (sparse.csr_array([[0, 1j]]), ValueError, "X must be real"),
    ],
)
def test_bad_points(X, error, message):
    with pytest.raises(error, match=message):
        rf.gram(rf.Gaussian(), X)


def test_the_bad_place_in_a_large_array():
    X = np.zeros((600_000, 2), np.float32)
    X[599_990, 1] = np.nan
    with pytest.raises(ValueError, match=r"Z\[599990, 1\] is NaN"):
        rf.gram(rf.Gaussian(), X[:1], X)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": "rbf"}, TypeError, "kernel must be a kernel object"),
        ({"kernel": rf.Gaussian}, TypeError, "kernel must be a kernel object"),
        ({"kernel": rf.Gaussian([1, 2, 3])}, ValueError, "X has 2 features, but length_scale has"),
        ({"Z": np.ones((3, 1))}, ValueError, "Z has 1 features, but X has 2"),
        ({"W": np.ones(4)}, ValueError, "W has 4 rows, but Z has 3"),
        ({"W": np.ones((3, 1, 1))}, ValueError, r"W must have shape \(3,\) or \(3, k\)"),
        ({"W": [1, np.nan, 1]}, ValueError, r"W\[1\] is NaN"),
        ({"W": sparse.eye_array(3)}, TypeError, "W must be dense"),
    ],
)
def test_arguments_that_do_not_fit_together(change, error, message):
    good = {"kernel": rf.Gaussian(), "X": np.ones((4, 2)), "Z": np.ones((3, 2)), "W": np.ones(3)}
    with pytest.raises(error, match=message):
        rf.matvec(**good | change)

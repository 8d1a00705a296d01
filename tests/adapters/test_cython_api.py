"""Builds the example package, with cython_probe.pyx added, against the installed library."""

import dataclasses
import importlib
import itertools
import os
import shutil
import subprocess
import sys
import sysconfig
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import rkhs_fast as rf

TESTS = Path(__file__).parents[1]
KERNEL = rf.Gaussian(1.5)
each_kernel = pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cython")
    source = shutil.copytree(TESTS.parent / "examples" / "cython_client", folder / "source")
    shutil.copy(TESTS / "cython_probe.pyx", source)
    with (source / "meson.build").open("a") as file:
        file.write(
            "py.extension_module('cython_probe', 'cython_probe.pyx', cython_args: cython_args, "
            "install: true)\n"
        )
    command = [sys.executable, "-m", "pip", "install", "--no-build-isolation", "--no-index"]
    command += ["--no-deps", "--config-settings=setup-args=-Doptimization=0"]
    # An error by default from GCC 14 on.
    command += ["--config-settings=setup-args=-Dc_args=-Werror=incompatible-pointer-types"]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    subprocess.run(
        [*command, "--target", folder / "site", source], env=os.environ | {"PATH": path}, check=True
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        return importlib.import_module("kernel_descent"), importlib.import_module("cython_probe")


@pytest.fixture
def probe(built):
    return built[1]


def evaluate(native, W, Z, intercept=None, scale=None, wanted=(True,) * 4):
    """The value, and the gradients in the weights, centres, intercept and length scale."""
    (n, d), k = Z.shape, W.shape[1]
    shapes = (n, k), (n, d), k, d
    out = [np.full(s, np.nan) if want else None for s, want in zip(shapes, wanted, strict=True)]
    value = np.full(1, np.nan)
    assert (
        native.evaluate(n, d, k, W, Z, intercept, scale, value, out if any(wanted) else None) == 0
    )
    return [value[0], *out]


def test_the_example(built, rng):
    example = built[0]
    X = rng.normal(size=(200, 2))
    y = np.sin(X[:, 0])
    Z, w, history = example.descend(X, y, KERNEL, X[:8], reg=1e-4, steps=300)
    assert history[0] == pytest.approx(np.mean(y**2))
    assert (np.diff(history) < 0).all()
    assert reference.objective(KERNEL, Z, w, 0.0, X, y, 1e-4) < history[-1] < history[0] / 5
    K = reference.gram(KERNEL, X, Z)
    assert_allclose(example.predict(KERNEL, X, Z, w), K @ w, atol=1e-12)
    assert_allclose(example.coverage(KERNEL, X, Z), K.max(axis=1), atol=1e-12)
    with pytest.raises(ValueError, match="does not match the handle"):
        example.predict(KERNEL, X, Z, w[1:])


def test_version(probe):
    assert probe.VERSIONS == (1, 1)


@each_kernel
@pytest.mark.parametrize(("m", "n", "k"), [(53, 70, 1), (5, 3, 19), (0, 4, 2), (4, 0, 2)])
def test_gram_and_product(probe, simd, rng, kernel, m, n, k):
    kernel = dataclasses.replace(kernel, length_scale=[1.0, 2.0, 3.0])
    X, Z, W = rng.normal(size=(m, 3)), rng.normal(size=(n, 3)), rng.normal(size=(n, k))
    K, centers = rf.gram(kernel, X, Z), probe.Centers()
    assert centers.pack(kernel, 3, Z, n, 3) == probe.OK
    Z[:] = np.nan  # the handle has its own copy
    wide, f = np.full((m, n + 2), -7.0), np.full((m, k), np.nan)
    assert centers.gram(X, m, 3, wide, n + 2) == probe.OK
    assert_array_equal(wide[:, :n], K)
    assert (wide[:, n:] == -7).all()
    assert centers.matvec(X, m, 3, W, n, k, f) == probe.OK
    assert_allclose(f, K @ W, atol=1e-11)


@each_kernel
@pytest.mark.parametrize("loss", [*reference.LOSSES, "poisson"], ids=reference.name_of)
def test_objective(probe, rng, kernel, loss):
    for k, n, reg, weighted in [(3, 37, 0.1, True), (2, 0, 0.1, False), (1, 5, 0.0, False)]:
        k = max(k, 2) if loss == "softmax" else k
        X, y = reference.make_data(rng, 110, 4, loss, k)
        weight = rng.integers(4, size=110) if weighted else None
        W, Z, b = rng.normal(size=(n, k)), rng.normal(size=(n, 4)), rng.normal(size=k)
        W /= 100 if loss == "poisson" else 1  # or exp overflows
        scale = rng.uniform(1, 2, 4)
        scaled = dataclasses.replace(kernel, length_scale=scale)
        E = rf.UnitObjective(X, y, kernel, reg=reg, loss=loss, sample_weight=weight)
        wrt = "weights", "centers", "intercept", "length_scale"
        result = E.value_and_grad(W, Z, intercept=b, length_scale=scale, wrt=wrt)
        expected = [result.value, *(getattr(result, f"d_{name}") for name in wrt)]
        native = probe.Objective(X, y, kernel, reg, loss, weight)
        found = evaluate(native, W, Z, b, scale)
        for a, e in zip(found, expected, strict=True):
            assert_allclose(a, e, rtol=1e-11, atol=1e-11)
        plain = reference.objective(scaled, Z, W, b, X, y, reg, loss, weight)
        assert found[0] == pytest.approx(plain, rel=1e-11)


def test_defaults_and_any_subset_of_gradients(probe, rng):
    X, y = reference.make_data(rng, 60, 3)
    native, W, Z = probe.Objective(X, y, KERNEL, 0.1), rng.normal(size=(9, 1)), X[:9]
    whole = evaluate(native, W, Z, np.zeros(1), np.full(3, KERNEL.length_scale))
    for wanted in itertools.product([False, True], repeat=4):
        for a, e in zip(evaluate(native, W, Z, wanted=wanted), whole, strict=True):
            if a is not None:
                assert_allclose(a, e, rtol=1e-13)
    ahead, behind = (evaluate(native, W, Z, None, np.full(3, 1.5 + h))[0] for h in (1e-6, -1e-6))
    assert whole[4].sum() == pytest.approx((ahead - behind) / 2e-6, rel=1e-6)


def test_threads_share_a_handle(probe, rng):
    X, y = reference.make_data(rng, 2000, 3)
    native, weights = probe.Objective(X, y, KERNEL, 0.1), rng.normal(size=(16, 50, 1))

    def run(W):
        return np.concatenate(evaluate(native, W, X[:50]), axis=None)

    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(run, weights)), list(map(run, weights)))


def test_a_handle_keeps_its_data_until_freed(probe, rng):
    X, y = rng.integers(5, size=(40, 2)).astype(float), rng.normal(size=40)
    W, Z, alive = np.ones((2, 1)), np.eye(2), weakref.ref(X)
    converted = probe.Objective(X.astype(int).tolist(), np.repeat(y, 2)[::2], KERNEL, 0.1)
    native = probe.Objective(X, y, KERNEL, 0.1)
    del X, y
    assert alive() is not None
    assert evaluate(native, W, Z)[0] == evaluate(converted, W, Z)[0]
    del native
    assert alive() is None


def test_bad_arguments_give_a_status(probe):
    X, Z, W, out = np.ones((4, 2)), np.ones((3, 2)), np.ones((3, 1)), np.zeros((4, 3))
    centers, native = probe.Centers(), probe.Objective(X, np.ones(4), KERNEL, 0.1)
    centers.pack(KERNEL, 2, Z, 3, 2)
    b, scale, value = np.ones(1), np.ones(2), np.zeros(1)
    # Each call, with the places of its sizes, of the pointers it needs, and of its inputs.
    for call, good, sizes, needed, inputs in [
        (probe.Centers().pack, [KERNEL, 2, Z, 3, 2], [3, 4], [0, 2], [2]),
        (centers.gram, [X, 4, 2, out, 3], [1, 2, 4], [0, 3], [0]),
        (centers.matvec, [X, 4, 2, W, 3, 1, out], [1, 2, 4, 5], [0, 3, 6], [0, 3]),
        (native.evaluate, [3, 2, 1, W, Z, b, scale, value], [0, 1, 2], [3, 4, 7], [3, 4, 5, 6]),
    ]:
        cases = [(i, bad, probe.BAD_SIZE) for i in sizes for bad in (-1, sys.maxsize)]
        cases += [(i, None, probe.NULL_POINTER) for i in needed]
        cases += [(i, good[i] * bad, probe.BAD_VALUE) for i in inputs for bad in (np.nan, np.inf)]
        for i, bad, status in cases:
            assert call(*good[:i], bad, *good[i + 1 :]) == status, (call, i, bad)
    assert centers.gram(X, 4, 2, out, 2) == probe.BAD_SIZE
    assert centers.gram(X, 8, 1, out, 3) == probe.BAD_SIZE
    assert centers.matvec(X, 4, 2, W, 3, 0, out) == probe.BAD_SIZE
    assert native.evaluate(3, 2, 1, W, Z, b, 0 * scale, value) == probe.BAD_VALUE
    assert centers.pack(KERNEL, 2, Z, 6, 1) == probe.BAD_SIZE
    assert centers.gram(X, 4, 2, out, 3) == probe.NULL_POINTER
    assert centers.matvec(X, 4, 2, W, 3, 1, out) == probe.NULL_POINTER
    empty = probe.Objective.__new__(probe.Objective)
    assert empty.evaluate(3, 2, 1, W, Z, b, scale, value) == probe.NULL_POINTER
    assert not out.any() and not value.any()


def test_statuses_as_errors(probe):
    probe.check(probe.OK)
    for status, error, words in [
        (probe.BAD_SIZE, ValueError, "a size"),
        (probe.NULL_POINTER, ValueError, "NULL"),
        (probe.BAD_VALUE, ValueError, "NaN"),
        (probe.NO_MEMORY, MemoryError, "no memory"),
        (99, ValueError, "not a status"),
    ]:
        with pytest.raises(error, match=words):
            probe.check(status)


def test_handles_validate_like_the_library(probe):
    X, y, custom = np.eye(2), np.ones(2), rf.CustomKernel(np.inner)
    for kernel, d, error, words in [
        (custom, 2, TypeError, "built-in kernel"),
        (KERNEL + KERNEL, 2, TypeError, "one profile.*got Sum"),
        (rf.Periodic(), 2, TypeError, "one profile.*got Periodic"),
        (rf.Linear(origin=1.0), 2, TypeError, "no Linear kernel with an origin"),
        ("rbf", 2, TypeError, "kernel object"),
        (KERNEL, 0, ValueError, "d must be at least 1"),
        (rf.Gaussian([1.0] * 3), 2, ValueError, "length_scale has 3"),
    ]:
        with pytest.raises(error, match=words):
            probe.Centers().pack(kernel, d, X, 2, 2)
    for arguments, words in [
        ((X, y, custom, 0.1), "CustomKernel"),
        ((sparse.csr_array(X), y, KERNEL, 0.1), "dense"),
        ((X, y[:1], KERNEL, 0.1), "y has 1 rows"),
        ((X, y, KERNEL, -1.0), "reg must be at least 0"),
        ((X, 2 * y, KERNEL, 0.1, "hinge"), "labels -1 and"),
        ((X, y, KERNEL, 0.1, "square", -y), "sample_weight"),
    ]:
        with pytest.raises(ValueError, match=words):
            probe.Objective(*arguments)

"""The native parts of a local model, against slow and obvious references."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

import rkhs_fast as rf
from rkhs_fast._data.trend import CONSTANT, NO_TREND
from rkhs_fast._gp.blocks import BlockPosterior, Blocks
from rkhs_fast._model.anchors import Anchors
from rkhs_fast._model.cells import Cells, CellSolution
from rkhs_fast._native.bisection import bisect

KERNELS = [
    rf.Matern([0.7, 1.0, 2.0]),
    rf.Transformed(rf.Gaussian(), np.arange(6.0).reshape(3, 2) / 5) + 0.3 * rf.LaplacianL1(),
    rf.Periodic(period=3.0).on([0]) * rf.Linear().on([1, 2]) + 0.5,
]


def anchors_at(points):
    identity = rf.KernelModel(rf.Linear(), *[np.eye(points.shape[1])] * 2)
    return Anchors(identity, np.outer([-9, 9], np.ones(points.shape[1])), points)


@pytest.mark.parametrize(("count", "d"), [(4, 1), (33, 2), (1500, 3), (200, 16)])
def test_the_blend_is_that_of_the_nearest_anchors(rng, simd, count, d):
    points, X = rng.normal(size=(count, d)), rng.normal(size=(300, d))
    blend = anchors_at(points[bisect(points, count)[0]]).blend(X)
    squares = np.sort(cdist(X, points, "sqeuclidean"), axis=1)[:, :4]
    leads = (squares[:, 3:] - squares[:, :3]) ** 2
    assert_allclose(blend.squares, squares, rtol=1e-12)
    assert_allclose(blend.shares, leads / leads.sum(axis=1, keepdims=True), atol=1e-9)


def test_one_anchor_has_the_whole_share(rng):
    blend = anchors_at(np.zeros((1, 2))).blend(rng.normal(size=(5, 2)))
    assert_array_equal(blend.shares, np.tile([1, 0, 0], (5, 1)))
    assert not blend.cells.any()


@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("kernel", KERNELS, ids=["plain", "sum", "product"])
def test_cells_are_solved_exactly(rng, simd, kernel, dense):
    X, y, noise = rng.normal(size=(150, 3)), rng.normal(size=(150, 2)), rng.uniform(0.1, 1, 150)
    sizes, held = [1, 31, 0, 32, 33, 8, 140], [0, 3, 0, 32, 1, 0, 70]
    groups = [rng.permutation(150)[:size] for size in sizes]
    starts, ends = np.cumsum([0, *sizes]), np.cumsum([0, *held])
    members = np.concatenate(groups).astype(np.int32)
    cells = Cells(kernel, X if dense else sparse.csr_array(X), starts, members)
    found = CellSolution.zeros(starts[-1], ends[-1], 2)
    cells.solve(slice(0, len(sizes)), noise, y, ends, found)
    for cell, own in enumerate(groups):
        if len(own):
            K, kept = kernel(X[own]), len(own) - held[cell]
            M = K + np.diag(noise[own])
            assert_allclose(found.weights[cells.span(cell)], np.linalg.solve(M, y[own]), atol=1e-9)
            gains, last = np.linalg.solve(M[:kept, :kept], K[:kept, kept:]), slice(*ends[cell:][:2])
            assert_allclose(found.predictions[last], gains.T @ y[own[:kept]], atol=1e-9)
            variances = K.diagonal()[kept:] - (gains * K[:kept, kept:]).sum(axis=0)
            assert_allclose(found.variances[last], variances, atol=1e-9)


@pytest.mark.parametrize("trend", [NO_TREND, CONSTANT], ids=["zero", "constant"])
@pytest.mark.parametrize("kernel", KERNELS, ids=["plain", "sum", "product"])
def test_blocks_have_the_likelihood_and_its_gradient(rng, simd, kernel, trend):
    X, y, noise = rng.normal(size=(200, 3)), rng.normal(size=(200, 2)), rng.uniform(0.1, 1, 200)
    parts, variances = np.split(rng.permutation(200), [2, 66, 99]), np.array([1.0, 3.0])

    def likelihood(kernel):
        total = 0.0
        for own in parts:
            A = np.linalg.inv(M := kernel(X[own]) + np.diag(noise[own]))
            r = y[own] - trend.size * A.sum(axis=0) @ y[own] / A.sum()
            total -= ((r * (A @ r)).sum(axis=0) / variances).sum() / 2 + np.linalg.slogdet(M)[1]
        return total

    blocks = Blocks(X, parts, trend)
    found = BlockPosterior(kernel, blocks, y[blocks.rows], noise[blocks.rows], "inverse")
    inverse = np.linalg.inv(kernel(X[parts[3]]) + np.diag(noise[parts[3]]))
    assert_allclose(found.inverse(3), inverse, atol=1e-10)
    assert_allclose(-(found.squares / variances).sum() / 2 - found.complexity(), likelihood(kernel))
    slopes = [
        likelihood(kernel.with_parameters(kernel.parameters + step))
        - likelihood(kernel.with_parameters(kernel.parameters - step))
        for step in 1e-5 * np.eye(len(kernel.parameters))
    ]
    gradient = found.slopes(variances, ["parameters"]).d_parameters
    assert_allclose(gradient, np.array(slopes) / 2e-5, rtol=1e-5, atol=1e-5)


def test_a_singular_block_gets_jitter():
    blocks = Blocks(np.zeros((5, 1)), [np.arange(5)], NO_TREND)
    found = BlockPosterior(rf.Gaussian(), blocks, np.ones((5, 1)), np.zeros(5), "nothing")
    assert_allclose(found.weights.sum(), 1, rtol=1e-2)


@pytest.mark.parametrize("count", [1, 2, 7, 100])
def test_bisection_cuts_a_line_into_equal_runs(rng, count):
    t = rng.permutation(100)
    order, sizes = bisect(np.outer(t, [1.0, 2.0]), count)
    assert sorted(order) == list(range(100))
    assert np.ptp(sizes) <= 1
    assert all(np.ptp(t[own]) == len(own) - 1 for own in np.split(order, sizes.cumsum()[:-1]))

"""Models under onnxruntime."""

import json
import tracemalloc

import numpy as np
import pytest
import reference
from numpy.testing import assert_allclose
from scipy import sparse

import rkhs_fast as rf

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

KERNELS = [*reference.KERNELS, *reference.NESTED, rf.Constant(0.3), rf.Periodic([1, 2], period=0.7)]
every_kernel = pytest.mark.parametrize("kernel", KERNELS, ids=reference.name_of)


def check(model, X, tolerance=1e-9):
    """Returns the graph's operators."""
    onnx.checker.check_model(proto := model.to_onnx(), full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
    X = X.astype(model.weights.dtype)
    scale = abs(model.predict(X)).max()
    for rows in X, X[:1], X[:0]:
        found, expected = session.run(["f"], {"X": rows})[0], model.predict(rows)
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert_allclose(found, expected, 0, tolerance * scale)
    return {node.op_type for node in proto.graph.node}


@every_kernel
@pytest.mark.parametrize("shift", [0, 1.7e9, [[0], [1e9]] * 6], ids=["near", "far", "both"])
def test_every_kernel_near_and_far_from_the_origin(rng, kernel, shift):
    Z = rng.normal(size=(12, 2)) + shift
    model = rf.KernelModel(kernel, Z, rng.normal(size=12), 0.1)
    # Mapped by a matrix, points 1e9 apart keep 7 digits of their gaps, here and in the library.
    loose = kernel == reference.NESTED[1] and np.ndim(shift)
    check(model, np.vstack([Z + rng.normal(size=Z.shape), Z, Z + 1e-7]), 1e-6 if loose else 1e-9)


@every_kernel
def test_float32_and_several_outputs(rng, kernel):
    Z = rng.normal(size=(12, 2))
    model = rf.KernelModel(kernel, Z, rng.normal(size=(12, 3)), [1, 2, 3]).astype("float32")
    check(model, np.vstack([Z, rng.normal(size=(9, 2))]), 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_nestings_with_any_number_of_units(seed):
    rng, n = np.random.default_rng(seed), [0, 1, 7, 20][seed % 4]
    Z, kernel = rng.normal(size=(n, 3)), 0.1 * reference.random_kernel(rng, 3, 3)
    check(rf.KernelModel(kernel, Z, rng.normal(size=n), 0.3), np.vstack([Z, np.eye(3)]), 1e-11)


def test_distances_are_expanded_only_where_that_is_accurate(rng):
    X, y = reference.make_data(rng, 200, 2)
    tame, cancelling = (rf.fit_exact(X, y, rf.Gaussian(), reg=reg) for reg in (1e-3, 1e-8))
    assert "Scan" not in check(tame, np.vstack([X, X + 1e9]), 1e-12)
    assert "Scan" in check(cancelling, X)


def test_sparse_centres_names_and_custom_kernels(rng):
    Z = sparse.csr_array(np.eye(2))
    check(model := rf.KernelModel(rf.Matern(), Z, [1, 2], feature_names=["a", "b"]), np.eye(2))
    assert json.loads(model.to_onnx().metadata_props[0].value) == ["a", "b"]
    with pytest.raises(TypeError, match="CustomKernel cannot be exported"):
        rf.KernelModel(2 * rf.CustomKernel(np.inner), [[1.0]], [1.0]).to_onnx()


def test_a_graph_beyond_protobufs_limit_is_refused_before_it_is_built():
    Z, W = sparse.eye_array(300, 10**6, format="csr"), np.ones(300)
    model = rf.KernelModel(rf.Gaussian(), Z, W)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"at least 2\.24 GiB.*fewer units"):
            model.to_onnx()
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_the_limit_counts_what_the_graph_holds(rng, monkeypatch):
    monkeypatch.setattr("rkhs_fast._model.onnx_graph.MAX_BYTES", 4000)
    Z, W = rng.normal(size=(30, 40)), np.ones(30)
    check(rf.KernelModel(rf.Gaussian().on([0, 1]), Z, W), Z)
    with pytest.raises(ValueError, match="2 GiB"):
        rf.KernelModel(rf.Transformed(rf.Gaussian(), np.eye(40)), Z[:1], W[:1]).to_onnx()

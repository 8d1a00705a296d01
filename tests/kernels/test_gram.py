"""`gram` and `matvec` against direct differences, under every instruction set."""

import mpmath
import numpy as np
import pandas as pd
import pytest
import reference
from calls import shown
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import rkhs_fast as rf

TOLERANCE = {np.float64: 1e-12, np.float32: 1e-5}
every_kernel = pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
every_dtype = pytest.mark.parametrize("dtype", TOLERANCE)
RADIAL = reference.KERNELS[:6]


def sizes(kernel, X, Z):
    """sqrt(K(x, x) K(z, z)), against which an entry's error is measured."""
    if reference.name_of(kernel) in ("linear", "polynomial"):
        return np.sqrt(np.outer(*(reference.gram(kernel, A).diagonal() for A in (X, Z))))
    origin = np.zeros((1, X.shape[1]))
    return np.full((X.shape[0], Z.shape[0]), reference.gram(kernel, origin).item())


def assert_gram(kernel, X, Z=None):
    K, Z = rf.gram(kernel, X, Z), X if Z is None else Z
    assert K.dtype == X.dtype
    allowed = TOLERANCE[K.dtype.type] * sizes(kernel, X, Z)
    assert (np.abs(K - reference.gram(kernel, X, Z)) <= allowed).all()


def assert_matvec(kernel, X, Z, W):
    f = rf.matvec(kernel, X, Z, W)
    assert (f.dtype, f.shape) == (W.dtype, (X.shape[0], *W.shape[1:]))
    allowed = TOLERANCE[f.dtype.type] * sizes(kernel, X, Z) @ np.abs(W)
    assert (np.abs(f - reference.gram(kernel, X, Z) @ W) <= allowed).all()


def with_scale(kernel, length_scale):
    return type(kernel)(**vars(kernel) | {"length_scale": length_scale})


@every_kernel
@every_dtype
def test_shapes_around_the_tiles(simd, rng, kernel, dtype):
    for m, n, d, k in [(1, 1, 1, 1), (7, 65, 3, 2), (101, 33, 17, 35), (13, 130, 131, 5)]:
        X, Z, W = (rng.normal(size=s).astype(dtype) for s in [(m, d), (n, d), (n, k)])
        scaled = with_scale(kernel, np.sqrt(d) * rng.uniform(0.5, 2, d))
        assert_gram(scaled, X, Z)
        assert_gram(scaled, X)
        assert_matvec(scaled, X, Z, W)
        assert_matvec(scaled, X, Z, W[:, 0])


@every_dtype
@pytest.mark.parametrize(("m", "n"), [(2500, 500), (40, 30000)], ids=["tall", "wide"])
def test_work_split_into_tasks(rng, dtype, m, n):
    X, Z, W = (rng.normal(size=s).astype(dtype) for s in [(m, 2), (n, 2), (n, 2)])
    assert_gram(rf.Gaussian(), X, Z)
    assert_matvec(rf.Gaussian(), X, Z, W)


def laid_out(A, layout):
    """The same values in another arrangement of memory."""
    match layout:
        case "fortran":
            return np.asfortranarray(A)
        case "backwards":
            return np.repeat(A[::-1], 2, axis=0)[::-2]
        case "columns":
            return np.repeat(A, 3, axis=1)[:, ::3]
        case "big-endian":
            return A.astype(A.dtype.newbyteorder(">"))
        case "unaligned":
            return np.frombuffer(b"." + A.tobytes(), A.dtype, offset=1).reshape(A.shape)
        case "read-only":
            return np.frombuffer(A.tobytes(), A.dtype).reshape(A.shape)
        case "frame":
            return pd.DataFrame(A)


layouts = st.sampled_from(
    ["fortran", "backwards", "columns", "big-endian", "unaligned", "read-only", "frame"]
)


@given(
    st.sampled_from(reference.KERNELS),
    st.sampled_from(list(TOLERANCE)),
    st.tuples(st.integers(1, 110), st.integers(1, 140), st.integers(1, 40), st.integers(1, 40)),
    st.tuples(layouts, layouts, layouts),
)
def test_any_shape_and_layout(kernel, dtype, shape, how):
    m, n, d, k = shape
    rng = np.random.default_rng(shape)
    clean = [(rng.normal(size=s) / d**0.5).astype(dtype) for s in [(m, d), (n, d), (n, k)]]
    X, Z, W = map(laid_out, clean, how)
    assert_matvec(kernel, *clean)
    np.testing.assert_array_equal(rf.matvec(kernel, X, Z, W), rf.matvec(kernel, *clean))
    np.testing.assert_array_equal(rf.gram(kernel, X, Z), rf.gram(kernel, *clean[:2]))
    for given_, original in zip((X, Z, W), clean, strict=True):
        np.testing.assert_array_equal(given_, original)


@pytest.mark.parametrize("kind", [list, np.int8, np.uint64, bool, np.float16, object])
def test_other_types_are_computed_in_float64(kind):
    X = np.array([[0.0, 1.0], [1.0, 1.0], [1.0, 0.0]])
    other = X.tolist() if kind is list else X.astype(kind)
    np.testing.assert_array_equal(rf.gram(rf.Matern(), other), rf.gram(rf.Matern(), X), strict=True)


def test_one_float64_argument_makes_the_result_float64(rng):
    X, w = rng.normal(size=(5, 2)).astype(np.float32), rng.normal(size=5)
    assert_gram(rf.Gaussian(), X.astype(np.float64), X)
    assert_matvec(rf.Gaussian(), X, X, w)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
def test_no_rows_or_no_centres(simd, form):
    some, none = form(np.ones((3, 2))), form(np.ones((0, 2)))
    kernel = rf.Gaussian()
    assert [kernel(none).shape, kernel(none, some).shape] == [(0, 0), (0, 3)]
    assert kernel(some, none).shape == (3, 0)
    assert rf.matvec(kernel, none, some, np.ones((3, 2))).shape == (0, 2)
    np.testing.assert_array_equal(rf.matvec(kernel, some, none, []), np.zeros(3))


@pytest.mark.parametrize("kernel", RADIAL, ids=reference.name_of)
@every_dtype
def test_data_far_from_the_origin(simd, rng, kernel, dtype):
    for d in (1, 5, 70):
        places = 10.0 ** rng.integers(-1, 10, size=(6, 1)) * rng.normal(size=(6, d))
        spread = 10.0 ** rng.integers(-9, 1, size=(80, 1)) / np.sqrt(d)
        X = (places[rng.integers(6, size=80)] + spread * rng.normal(size=(80, d))).astype(dtype)
        assert_gram(kernel, X)
        assert_gram(kernel, X[:30], X[20:])
        assert_matvec(kernel, X[:30], X[20:], rng.normal(size=60).astype(dtype))


def test_timestamps(simd):
    row = rf.Gaussian()(1.7e9 + np.arange(6.0)[:, None])[0]
    np.testing.assert_allclose(row[:4], [1, 0.606531, 0.135335, 0.011109], atol=1e-6)
    K = rf.Gaussian()([[0], [1], [1e9], [1e9 + 1]])
    np.testing.assert_allclose([K[0, 1], K[2, 3]], np.exp(-0.5), rtol=1e-14)


def test_a_far_query_does_not_spoil_a_near_one(simd):
    alone, together = (rf.Gaussian()(X, [[0], [1]])[0] for X in ([[0.3]], [[0.3], [1e9]]))
    np.testing.assert_array_equal(alone, together)
    np.testing.assert_allclose(alone, [0.955997, 0.782705], atol=1e-6)


@every_dtype
def test_equal_points_give_exactly_one_and_the_matrix_is_symmetric(simd, rng, dtype):
    X = (3 + rng.normal(size=(150, 11))).astype(dtype)
    for kernel in (rf.Gaussian(3), rf.Exponential(3), rf.Matern(3), rf.LaplacianL1(9)):
        assert (kernel(X, X.copy()).diagonal() == 1).all()
    for kernel in reference.KERNELS:
        np.testing.assert_array_equal(kernel(X), kernel(X).T)


@every_kernel
@pytest.mark.parametrize(
    ("dtype", "unit"),
    [(np.float64, 1e250), (np.float64, 1e-250), (np.float32, 1e25), (np.float32, 1e-25)],
)
def test_huge_and_tiny_units(simd, rng, kernel, dtype, unit):
    assert_gram(with_scale(kernel, unit), (unit * rng.normal(size=(20, 3))).astype(dtype))


@pytest.mark.parametrize("kernel", RADIAL, ids=reference.name_of)
@every_dtype
def test_distances_whose_squares_overflow(simd, kernel, dtype):
    root = np.sqrt(np.finfo(dtype).max)
    far = np.concatenate([np.geomspace(root / 4, root * 4, 30), [root**1.5, root**2 / 2]])
    X = np.concatenate([np.zeros(1), far, -far]).astype(dtype)[:, None]
    height = kernel(X[:1]).item()
    np.testing.assert_allclose(kernel(X, X), height * np.eye(len(X)), atol=1e-20)


@every_dtype
def test_exp_against_mpmath(simd, rng, dtype):
    """LaplacianL1 in one dimension is exp(-x) with nothing else to round."""
    info = np.finfo(dtype)
    underflow = -np.log(float(info.tiny))
    x = np.concatenate(
        [
            np.geomspace(info.tiny, 1, 100),
            rng.uniform(0, 2, 300),
            rng.uniform(0, underflow, 300),
            np.linspace(underflow - 2, underflow + 100, 300),
            [0, 1e10, info.max],
        ]
    ).astype(dtype)
    values = rf.LaplacianL1()(np.zeros((1, 1), dtype), x[:, None])[0]
    with mpmath.workdps(30):
        exact = np.array([float(mpmath.exp(-mpmath.mpf(float(t)))) for t in x])
    normal = exact > 2 * info.tiny
    np.testing.assert_allclose(values[normal], exact[normal], rtol=3 * info.eps)
    assert (values[~normal] >= 0).all()
    assert (values[~normal] <= 1.01 * exact[~normal] + info.smallest_subnormal).all()
    assert values[-3:].tolist() == [1, 0, 0]


@every_dtype
@pytest.mark.parametrize("power", [0.05, 0.5, 1, 30])
def test_inverse_multiquadric_over_many_decades(simd, dtype, power):
    Z = np.geomspace(1e-12, 1e12, 300, dtype=dtype)[:, None]
    assert_gram(rf.InverseMultiquadric(offset=0.7, power=power), Z[:1] * 0, Z)


def test_subnormals_are_not_left_flushed(simd):
    rf.Gaussian()([[0.0], [38.0]])
    assert np.float64(1e-300) * 1e-10 > 0


def test_the_variants_end_with_the_portable_one():
    assert shown("SIMD").endswith(" portable)")


class TestOut:
    @pytest.mark.parametrize("order", ["C", "F", "strided"])
    @every_dtype
    def test_is_filled_and_returned(self, rng, order, dtype):
        X, Z, W = (rng.normal(size=s).astype(dtype) for s in [(9, 2), (70, 2), (70, 3)])
        kernel = rf.Gaussian()
        for call, arguments in [
            (rf.gram, (X, Z)),
            (rf.gram, (X,)),
            (rf.matvec, (X, Z, W)),
            (rf.matvec, (X, Z, W[:, 0])),
        ]:
            expected = call(kernel, *arguments)
            out = np.full_like(expected, np.nan, order=order if order != "strided" else "C")
            out = np.repeat(out, 2, axis=0)[::2] if order == "strided" else out
            assert call(kernel, *arguments, out=out) is out
            np.testing.assert_array_equal(out, expected)

    def test_may_be_one_of_the_inputs(self, rng):
        X, w = rng.normal(size=(120, 120)), rng.normal(size=120)
        K = reference.gram(kernel := rf.Gaussian(10), X)
        expected = K @ w
        np.testing.assert_allclose(rf.matvec(kernel, X, X, w, out=w), expected, atol=1e-12)
        np.testing.assert_allclose(rf.gram(kernel, X, out=X), K, atol=1e-12)

    def test_may_be_a_memory_map(self, tmp_path):
        out = np.memmap(tmp_path / "gram", np.float64, "w+", shape=(2, 2))
        rf.gram(rf.Linear(), [[1], [2]], out=out).flush()
        assert np.fromfile(tmp_path / "gram").tolist() == [1, 2, 2, 4]

    @pytest.mark.parametrize(
        ("out", "error", "message"),
        [
            (np.zeros((2, 3)), ValueError, r"out must have shape \(2, 2\)"),
            (np.zeros((2, 2), np.float32), ValueError, "dtype float64"),
            (np.broadcast_to(0.0, (2, 2)), ValueError, "out is read-only"),
            ([[0, 0], [0, 0]], TypeError, "out must be a NumPy array"),
        ],
    )
    def test_must_suit(self, out, error, message):
        with pytest.raises(error, match=message):
            rf.gram(rf.Linear(), [[1], [2]], out=out)


class TestSparse:
    @every_kernel
    @every_dtype
    def test_against_dense(self, rng, kernel, dtype):
        X, Z = (rng.normal(size=(m, 30)) * (rng.random((m, 30)) < 0.15) for m in (25, 70))
        X[3], Z[5], Z[6] = 0, 0, X[0]
        X, Z, W = X.astype(dtype), Z.astype(dtype), rng.normal(size=(70, 2)).astype(dtype)
        kernel = with_scale(kernel, rng.uniform(1, 4, 30))
        assert_gram(kernel, sparse.csc_array(X))
        for first, second in [
            (sparse.csr_array, sparse.csc_matrix),
            (sparse.csr_matrix, np.asarray),
            (np.asarray, sparse.coo_array),
        ]:
            assert_gram(kernel, first(X), second(Z))
            assert_matvec(kernel, first(X), second(Z), W)

    @pytest.mark.parametrize("kernel", RADIAL, ids=reference.name_of)
    def test_far_from_the_origin(self, rng, kernel):
        X = rng.normal(size=(20, 6)) * (rng.random((20, 6)) < 0.5)
        X[:, 2] += 1.7e9
        assert_gram(kernel, sparse.csr_array(X))

    def test_work_split_into_tasks(self, rng):
        X, Z = (sparse.random_array((m, 3), density=0.5, random_state=rng) for m in (20, 20000))
        assert_gram(rf.Gaussian(), X, Z)
        assert_matvec(rf.Gaussian(), X, Z, rng.normal(size=20000))

    def test_unsorted_and_repeated_indices_are_left_as_they_came(self):
        X = sparse.csr_array(([1.0, 2.0, 3.0, 0.0, 1.0], [2, 0, 2, 1, 0], [0, 4, 5]), shape=(2, 3))
        np.testing.assert_allclose(rf.Gaussian(3)(X), rf.Gaussian(3)([[2, 0, 4], [1, 0, 0]]))
        assert X.indices.tolist() == [2, 0, 2, 1, 0]

    def test_is_never_made_dense(self):
        m, d = 5000, 2_000_000  # 80 GB
        X = sparse.csr_array((np.ones(m), np.arange(m) * 400, np.arange(m + 1)), shape=(m, d))
        f = rf.matvec(rf.Gaussian(), X, X[:3], [1, 0, 0])
        np.testing.assert_allclose(f, np.where(np.arange(m), np.exp(-1), 1))


class TestCustom:
    @pytest.mark.parametrize(("m", "n"), [(4, 3), (700, 90), (20, 2500)])
    def test_against_the_function(self, rng, m, n):
        kernel = rf.CustomKernel(lambda A, B: np.minimum(A, B.T))
        X, Z, W = rng.random((m, 1)), rng.random((n, 1)), rng.random((n, 2))
        np.testing.assert_array_equal(kernel(X, Z), np.minimum(X, Z.T))
        np.testing.assert_array_equal(kernel(X), np.minimum(X, X.T))
        np.testing.assert_allclose(rf.matvec(kernel, X, Z, W), np.minimum(X, Z.T) @ W)

    def test_rows_keep_their_type(self):
        shared = rf.CustomKernel(lambda A, B: [[len(set(a) & set(b)) for (b,) in B] for (a,) in A])
        assert shared([["abc"], ["cd"]]).tolist() == [[3, 1], [1, 2]]
        assert shared(np.array([[{1, 2}], [{2}]])).tolist() == [[2, 1], [1, 1]]

    def test_cannot_change_the_rows(self):
        X = np.ones((2, 1))
        with pytest.raises(ValueError, match="read-only"):
            rf.CustomKernel(lambda A, B: np.add(A, 1, out=A))(X)
        assert X.flags.writeable

    @pytest.mark.parametrize(
        ("function", "message"),
        [
            (lambda A, B: A, r"one value per pair of rows, shape \(2, 2\)"),
            (lambda A, B: A * B.T * np.nan, "custom kernel's block must be finite"),
            (lambda A, B: A + 2 * B.T, "not symmetric: for rows 0 and 1"),
        ],
    )
    def test_bad_functions(self, function, message):
        with pytest.raises(ValueError, match=message):
            rf.CustomKernel(function)([[1.0], [2.0]])


@pytest.mark.slow
def test_more_than_two_to_the_31_entries(tmp_path, rng):
    """The 8.7 GB go to a file, so that the test needs that much disk but little memory."""
    m = 46_600
    X = rng.normal(size=(m, 2)).astype(np.float32)
    rows = np.r_[0, 2**31 // m, rng.integers(m, size=20), m - 1]
    expected = reference.gram(rf.Gaussian(), X[rows], X)
    path = tmp_path / "gram"
    try:
        K = np.memmap(path, np.float32, "w+", shape=(m, m))
        assert K.size > 2**31
        for Z in (X, None):
            K[rows] = np.nan
            rf.gram(rf.Gaussian(), X, Z, out=K)
            np.testing.assert_allclose(K[rows], expected, atol=1e-5)
    finally:
        path.unlink()


@pytest.mark.parametrize("kernel", reference.KERNELS, ids=reference.name_of)
def test_few_wide_rows_against_many_with_one_far_away(rng, kernel):
    X, Z = rng.normal(size=(2, 40)) / 4, rng.normal(size=(600, 40)) / 4
    X[1] += 1e9
    out = np.empty((2, 600))
    assert rf.gram(kernel, X, Z, out=out) is out
    np.testing.assert_allclose(out[0], reference.gram(kernel, X[:1], Z)[0], atol=1e-12)


@every_dtype
@pytest.mark.parametrize("clusters", [2, 5, 12])
@pytest.mark.parametrize("kernel", RADIAL, ids=reference.name_of)
def test_distant_clusters_with_origins_of_their_own(simd, rng, kernel, clusters, dtype):
    d, kernel = 30, with_scale(kernel, 5.0)
    places = 1e4 * rng.normal(size=(clusters, d))
    X, Z = ((rng.normal(size=(m, d)) + rng.choice(places, m)).astype(dtype) for m in (70, 150))
    assert_gram(kernel, X, Z)
    assert_gram(kernel, Z)
    assert_matvec(kernel, X, Z, rng.normal(size=150).astype(dtype))

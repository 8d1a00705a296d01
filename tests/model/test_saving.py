import copy
import dataclasses
import errno
import io
import json
import os
import pickle
import pickletools
import stat
import tracemalloc
import zipfile
from pathlib import Path

import joblib
import numpy as np
import pytest
from calls import linux_only, python
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import rkhs_fast as rf
from rkhs_fast import losses
from rkhs_fast._model.archive import write as write_archive

V1, V2, V3 = (Path(__file__).parents[1] / "fixtures" / version for version in ("v1", "v2", "v3"))
Z = np.array([[0.5, 0.0, -1.0], [0.0, 0.0, 0.0], [1.5, 0.25, 0.0]])
W = np.array([[1.0, -0.5], [-2.0, 0.125], [0.75, 3.0]])
SCALES = (0.7, 1.1, 2.3)


def record(loss, **changes):
    fields = {
        "reg": 1e-3,
        "effective_reg": 2e-3,
        "intercept": True,
        "max_norm": None,
        "weighted": False,
        "objective": 0.1,
        "converged": True,
        "stop_reason": "tolerance",
        "n_iter": 0,
        "solver": "cholesky",
        "rank": 3,
    }
    return rf.FitInfo(loss=loss, **fields | changes)


FULL = record(
    losses.Quantile(0.9),
    max_norm=4.5,
    weighted=True,
    converged=False,
    stop_reason="max_iter",
    n_iter=2,
    jitter=1e-12,
    history=(0.3, 0.1),
    center_indices=np.array([4, 0, 2]),
    residual=1e-9,
    gap=1e-4,
    multipliers=np.arange(10).reshape(5, 2) / 20,
    excess=np.inf,
)
# The files in fixtures/v1 hold these models, as version 1 wrote them. Never write them again.
MODELS = {
    "bare": rf.KernelModel(rf.Gaussian(1.3), Z, W[:, 0]),
    "full": rf.KernelModel(rf.Matern(SCALES, nu=2.5), Z, W, [0.1, -0.2], info=FULL),
    "float32": rf.KernelModel(
        rf.InverseMultiquadric(2.0, offset=0.5, power=1.5), Z, W, 0.3, info=record("softmax")
    ).astype(np.float32),
    "sparse": rf.KernelModel(
        rf.Polynomial(SCALES, degree=2, offset=0.5),
        sparse.csr_array(Z),
        W[:, 1],
        -1.0,
        info=record("hinge", multipliers=np.array([1.0, 0.0, -0.5])),
    ),
    "no_units": rf.KernelModel(rf.Linear(), Z[:0], W[:0, 0], 7.0, info=record("square", rank=0)),
    "huber": rf.KernelModel(rf.Exponential(0.9), Z, W[:, :1], info=record(losses.Huber(0.4))),
    "epsilon": rf.KernelModel(
        rf.LaplacianL1(3.0), Z, W[:, 0], info=record(losses.EpsilonInsensitive(0.05))
    ),
}
# The files in fixtures/v2 hold those and these, as version 2 wrote them.
MATRIX = [[1.0, 0.5], [0.0, -2.0], [0.25, 0.0]]
VERSION_1 = list(MODELS)
MODELS |= {
    "nested": rf.KernelModel(
        2.5 * rf.Transformed(rf.Matern((0.7, 1.1), nu=2.5) + rf.Linear().on(1), MATRIX)
        + rf.Periodic(SCALES, period=3.0) * rf.Gaussian().on([2, 0])
        + rf.Constant(0.5),
        Z,
        W,
        [0.1, -0.2],
        info=FULL,
    ),
    "named": rf.KernelModel(
        rf.Gaussian(2.0), Z, W[:, 0], info=record("poisson"), feature_names=["a", "b", "größe"]
    ),
    "custom_loss": rf.KernelModel(rf.Gaussian(2.0), Z, W[:, 0], info=record("custom")),
}
# The files in fixtures/v3 hold only what version 3 added.
VERSION_2 = list(MODELS)
MODELS |= {
    "origin": rf.KernelModel(
        rf.Linear(SCALES, origin=(2.0, 0.0, -1.0)) + rf.Linear(origin=0.5) * rf.Linear().on(1), Z, W
    ),
}
each_model = pytest.mark.parametrize("name", MODELS)


def assert_same(model, original):
    assert type(model) is rf.KernelModel
    assert (model.kernel, model.feature_names) == (original.kernel, original.feature_names)
    assert sparse.issparse(model.centers) == sparse.issparse(original.centers)
    for name in ("centers", "weights", "intercept"):
        assert_same_value(getattr(model, name), getattr(original, name))
    assert (model.info is None) == (original.info is None)
    for field in dataclasses.fields(original.info) if original.info else ():
        assert_same_value(getattr(model.info, field.name), getattr(original.info, field.name))


def assert_same_value(value, original):
    assert type(value) is type(original)
    if sparse.issparse(value):
        assert_array_equal(value.toarray(), original.toarray(), strict=True)
        assert not value.data.flags.writeable
    elif isinstance(value, np.ndarray):
        assert_array_equal(value, original, strict=True)
        assert not value.flags.writeable
    else:
        assert value == original


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.npz"


def rewritten(path, name, changes):
    """Save a model with some members changed, or dropped if None, and its contents to match."""
    MODELS[name].save(path)
    with np.load(path) as archive:
        members = {k: v for k, v in (dict(archive) | changes).items() if v is not None}
    np.savez(path, **members | {"contents": sorted(members)})
    return path


@each_model
def test_round_trip(name, path):
    MODELS[name].save(path)
    assert_same(rf.load(path), MODELS[name])
    with np.load(path, allow_pickle=False) as archive:
        assert all(array.dtype.kind in "fibU" for array in archive.values())


@pytest.mark.parametrize("points", [np.asarray, np.float32, sparse.csr_array])
def test_fitted_model(points, rng, path):
    X, y = points(rng.normal(size=(30, 3))), rng.normal(size=(30, 2))
    weight = rng.integers(3, size=30)
    model = rf.fit_exact(X, y, rf.Gaussian(SCALES), reg=1e-3, sample_weight=weight, intercept=True)
    model.save(str(path))
    loaded = rf.load(str(path))
    assert_same(loaded, model)
    assert_array_equal(loaded.predict(X), model.predict(X), strict=True)


@pytest.mark.parametrize("centers", [sparse.csr_array((0, 3)), sparse.csr_array(np.float32(Z))])
def test_sparse_corner_cases(centers, path):
    model = rf.KernelModel(rf.Gaussian([2.0] * 3), centers, np.ones(centers.shape[0], np.float32))
    model.save(path)
    assert_same(rf.load(path), model)


def test_the_format_covers_the_record(path):
    MODELS["full"].save(path)
    with np.load(path) as file:
        assert {f"info.{field.name}" for field in dataclasses.fields(rf.FitInfo)} <= set(file)


def test_the_limit_on_nesting(path):
    deepest = sum(rf.Gaussian(1.0 + i) for i in range(257))
    rf.KernelModel(deepest, Z, W).save(path)
    assert rf.load(path).kernel == deepest
    with pytest.raises(ValueError, match="nested more than 256 deep"):
        rf.KernelModel(2 * deepest, Z, W).save(path)
    with np.load(path) as file:
        inner = {f"kernel.{name}": file[name] for name in file if name.startswith("kernel")}
    outer = {"kernel": "Amplified", "kernel.amplitude": 2.0, "kernel.length_scale": None}
    with pytest.raises(ValueError, match=r"damaged.*nested more than 256 deep"):
        rf.load(rewritten(path, "bare", inner | outer))


def test_file_objects(path):
    MODELS["nested"].save(file := io.BytesIO())
    file.seek(0)
    assert_same(rf.load(file), MODELS["nested"])
    assert not file.closed
    with path.open("w") as text, pytest.raises(TypeError, match="binary mode"):
        MODELS["bare"].save(text)
    with pytest.raises(TypeError, match="path must be a path"):
        rf.load(None)


def test_python_objects_are_never_written(path):
    with pytest.raises(TypeError, match="classes cannot be saved"):
        write_archive(path, "committee", {"classes": [None, 1]})


def test_a_file_of_an_unknown_kind(path):
    with pytest.raises(ValueError, match="of the kind 'committee'"):
        rf.load(rewritten(path, "bare", {"kind": "committee"}))


@pytest.mark.parametrize(
    ("folder", "name"),
    [(V1, name) for name in VERSION_1] + [(V2, name) for name in VERSION_2] + [(V3, "origin")],
)
def test_every_version_opens(folder, name):
    expected = json.loads((folder / "predictions.json").read_text())
    unpickled = pickle.loads((folder / "models.pickle").read_bytes())[name]
    for model in (rf.load(folder / f"{name}.npz"), unpickled):
        assert_same(model, MODELS[name])
        assert_allclose(model.predict(expected["X"]), expected[name], rtol=1e-12)


def test_the_path_is_used_as_given(tmp_path):
    for name in ("model", "model.bin", "m" * 255):
        MODELS["bare"].save(tmp_path / name)
        assert os.listdir(tmp_path) == [name]
        assert_same(rf.load(tmp_path / name), MODELS["bare"])
        (tmp_path / name).unlink()


@pytest.mark.skipif(os.name != "posix", reason="POSIX permissions and links")
def test_permissions_and_links(path, tmp_path):
    (tmp_path / "ordinary").touch()
    MODELS["bare"].save(path)
    assert path.stat().st_mode == (tmp_path / "ordinary").stat().st_mode
    path.chmod(0o640)
    link = tmp_path / "link"
    link.symlink_to(path)
    MODELS["full"].save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(path.stat().st_mode) == 0o640
    assert_same(rf.load(path), MODELS["full"])


@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root gives files away")
@pytest.mark.parametrize("may_set", ["both", "group", "neither"])
def test_owner_and_group_are_kept_where_permitted(may_set, path, monkeypatch):
    def restricted(path, owner, group, chown=os.chown):
        if may_set == "neither" or (may_set == "group" and owner != -1):
            raise PermissionError
        chown(path, owner, group)

    MODELS["bare"].save(path)
    new = path.stat()
    os.chown(path, 1234, 5678)
    monkeypatch.setattr(os, "chown", restricted)
    MODELS["full"].save(path)
    assert path.stat().st_uid == (1234 if may_set == "both" else new.st_uid)
    assert path.stat().st_gid == (new.st_gid if may_set == "neither" else 5678)
    assert_same(rf.load(path), MODELS["full"])


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(error, path, monkeypatch):
    def fail_halfway(file, **members):
        file.write(b"PK half a file")
        raise error

    MODELS["bare"].save(path)
    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", fail_halfway)
    with pytest.raises(type(error)):
        MODELS["full"].save(path)
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


@linux_only
def test_a_killed_save_leaves_nothing_behind(path):
    try:
        os.close(os.open(path.parent, os.O_TMPFILE | os.O_WRONLY))
    except OSError:
        pytest.skip("this file system has no files without a name")
    MODELS["bare"].save(path)
    before = path.read_bytes()
    killed = python(f"""
import os, signal, rkhs_fast as rf
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
rf.KernelModel(rf.Gaussian(), [[0.0]], [1.0]).save({str(path)!r})
""")
    assert killed.returncode == -9
    assert os.listdir(path.parent) == [path.name] and path.read_bytes() == before


def test_where_drafts_have_names_a_later_save_removes_abandoned_ones(path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    with monkeypatch.context() as killed:
        for step in "replace", "unlink":
            killed.setattr(type(path), step, lambda *_, **__: None)
        for _ in range(2):
            MODELS["bare"].save(path)
    abandoned, recent = path.parent.iterdir()
    (foreign := path.with_name(".notes.tmp")).touch()
    for old in abandoned, foreign:
        os.utime(old, (0, 0))
    MODELS["bare"].save(path)
    assert set(path.parent.iterdir()) == {path, recent, foreign}
    assert_same(rf.load(path), MODELS["bare"])


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"model\.npz"):
        MODELS["bare"].save(tmp_path / "missing" / "model.npz")
    with pytest.raises(ValueError, match="regular file"):
        MODELS["bare"].save(tmp_path)
    with pytest.raises(FileNotFoundError):
        rf.load(tmp_path / "model.npz")
    assert os.listdir(tmp_path) == []


def test_the_users_code_cannot_be_saved(path):
    class Narrow(rf.Gaussian):
        pass

    with pytest.raises(TypeError, match="CustomKernel cannot be saved"):
        rf.KernelModel(rf.CustomKernel(np.inner), Z, W).save(path)
    with pytest.raises(TypeError, match="CustomKernel cannot be saved"):
        rf.KernelModel(rf.Linear() + rf.CustomKernel(np.inner), Z, W).save(path)
    with pytest.raises(TypeError, match=r"its kernel\.k2 is a Narrow"):
        rf.KernelModel(rf.Linear() * Narrow(), Z, W).save(path)
    with pytest.raises(TypeError, match="its kernel is a Narrow"):
        rf.KernelModel(Narrow(), Z, W).save(path)
    assert os.listdir(path.parent) == []


@pytest.mark.parametrize(
    "write",
    [
        lambda file: file.write(b"x,y\n1,2\n"),
        lambda file: pickle.dump(MODELS["bare"], file),
        lambda file: np.save(file, Z),
        lambda file: np.savez(file),
        lambda file: np.savez(file, weights=W, other=np.array([None])),
        lambda file: sparse.save_npz(file, sparse.csr_array(Z)),
    ],
)
def test_foreign_files(write, path):
    with path.open("wb") as file:
        write(file)
    with pytest.raises(ValueError, match=r"model\.npz' is not a model saved by rkhs_fast"):
        rf.load(path)


def test_newer_file(path):
    with pytest.raises(ValueError, match=r"format version 99.*Upgrade"):
        rf.load(rewritten(path, "bare", {"version": 99, "weights": None}))


def test_truncated_files(path):
    whole = (V1 / "full.npz").read_bytes()
    for size in [0, *range(2, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match="damaged or incomplete" if size else "is empty"):
            rf.load(path)


def test_a_flipped_bit_never_gives_another_model(path, rng):
    whole, refused = (V1 / "full.npz").read_bytes(), 0
    for place in rng.choice(len(whole), 150, replace=False):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << int(rng.integers(8))
        path.write_bytes(damaged)
        try:
            model = rf.load(path)
        except ValueError as error:
            assert "damaged" in str(error) or "is not a model" in str(error)
            refused += 1
        else:  # the bit was in a date or the like
            assert_same(model, MODELS["full"])
    assert refused > 75


def test_a_damaged_length_is_noticed(path):
    info = record("square", history=(1.0,) * 9000)
    rf.KernelModel(rf.Linear(), Z, W, info=info).save(path)
    path.write_bytes(path.read_bytes().replace(b"(9000,)", b"(1000,)"))
    with pytest.raises(ValueError, match="checksum"):
        rf.load(path)


def repacked(path, changes, compression=zipfile.ZIP_STORED):
    """The bare model's file with some members' bytes changed, and right checksums."""
    with zipfile.ZipFile(V1 / "bare.npz") as old, zipfile.ZipFile(path, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name.removesuffix(".npy")) or old.read(name))
    return path


def header(shape, dtype="<f8"):
    file = io.BytesIO()
    fields = {"descr": dtype, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, fields)
    return file.getvalue()


@pytest.mark.parametrize(
    "changes",
    [
        {"centers": header((2**40, 3))},
        {"centers": header((-(2**40), -3))},
        {"format": header((2**40,))},
        {"weights": header((), "<U500000000")},
        {"contents": header((2**40,), "<U0")},
        {"contents": header((2**40, 0))},
        {"centers": header((0, 3)), "weights": header((0, 2**40))},
    ],
)
def test_a_huge_shape_is_damage(changes, path):
    with pytest.raises(ValueError, match=r"damaged.*claims the shape"):
        rf.load(repacked(path, changes))


def test_a_zip_bomb_is_not_unpacked(path):
    repacked(path, {"weights": header((2**22,)) + bytes(2**25)}, zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=r"damaged.*claim to unpack to"):
            rf.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1e6
    finally:
        tracemalloc.stop()
    with pytest.raises(ValueError, match=r"damaged.*compressed in a way"):
        rf.load(repacked(path, {}, zipfile.ZIP_BZIP2))


def test_compressed_files_and_wide_empty_models_are_not_damaged(path):
    assert_same(rf.load(repacked(path, {}, zipfile.ZIP_DEFLATED)), MODELS["bare"])
    rf.KernelModel(rf.Linear(), np.empty((0, 2**30)), []).save(path)
    assert rf.load(path).centers.shape == (0, 2**30)


def test_a_lost_member_is_noticed(path):
    with np.load(V1 / "full.npz") as archive:
        np.savez(path, **{key: array for key, array in archive.items() if key != "info.max_norm"})
    with pytest.raises(ValueError, match=r"damaged.*info\.max_norm"):
        rf.load(path)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("bare", {"version": 0}, "no format version 0"),
        ("bare", {"version": "1"}, "its version has dtype"),
        ("bare", {"weights": None}, "no member 'weights'"),
        ("bare", {"weights": [1.0, 2.0]}, "weights has 2 rows"),
        ("bare", {"weights": [1.0, np.nan, 2.0]}, "weights must be finite"),
        ("bare", {"weights": np.array([1, 2, 3], object)}, "allow_pickle"),
        ("bare", {"kernel": "CustomKernel"}, "unknown 'CustomKernel'"),
        ("bare", {"kernel.length_scale": -1.0}, "length_scale must be positive"),
        ("bare", {"kernel": "Kernel"}, "abstract"),
        ("bare", {"kind": None}, "no member 'kind'"),
        ("nested", {"kernel.k1.k2": "Huber"}, "kernel.k1.k2 is the unknown 'Huber'"),
        ("nested", {"kernel.k1.k1.amplitude": -1.0}, "amplitude must be"),
        ("nested", {"kernel.k1.k2.k2.features": [7]}, "the column 7"),
        ("sparse", {"centers.indices": [0, 2, 0, 70]}, "must be < 3"),
        ("full", {"info.reg": "small"}, "its info.reg has dtype"),
        ("full", {"info.solver": None}, "no member 'info.solver'"),
        ("full", {"info.loss.level": 2.0}, "level must be less than 1"),
    ],
)
def test_inconsistent_files(name, changes, cause, path):
    with pytest.raises(ValueError, match=f"damaged or incomplete: .*{cause}"):
        rf.load(rewritten(path, name, changes))


@each_model
def test_pickle_and_joblib(name, path):
    original = MODELS[name]
    expected = original.predict(Z)  # which leaves native memory in the model
    joblib.dump(original, path)
    mapped = joblib.load(path, mmap_mode="r")
    for model in (pickle.loads(pickle.dumps(original)), copy.deepcopy(original), mapped):
        assert_same(model, original)
        assert_array_equal(model.predict(Z), expected)


def test_a_custom_kernel_pickles():
    model = rf.KernelModel(rf.CustomKernel(np.inner), Z, W)
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(Z), Z @ Z.T @ W)


def test_pickles_hold_only_public_names():
    names = {
        argument
        for opcode, argument, _ in pickletools.genops(pickle.dumps(MODELS, protocol=2))
        if opcode.name == "GLOBAL" and argument.startswith("rkhs_fast")
    }
    assert {"rkhs_fast KernelModel", "rkhs_fast FitInfo"} <= names
    assert not [name for name in names if "._" in name or " _" in name]

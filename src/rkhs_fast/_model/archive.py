"""The file format of saved models, which docs/saving.md describes.

The tables below are the format. A released entry never changes, and a new one raises VERSION.
"""

import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeAlias, TypeVar

import numpy as np
from numpy.lib import format as npy
from scipy import sparse

from .. import kernels, losses
from .._native.types import Array, Points
from .._runtime.arrays import is_dense
from ..kernels import Kernel
from .info import FitInfo

FORMAT = "rkhs_fast.KernelModel"
VERSION = 1
#: `write` compresses nothing, but a file that was compressed later may unpack to this many times
#: its size, and any file to this many bytes.
_EXPANSION, _HARMLESS = 100, 1 << 24

FilePath: TypeAlias = str | os.PathLike[str]
Members: TypeAlias = dict[str, Any]
Classes: TypeAlias = Mapping[str, tuple[type, tuple[str, ...]]]
Model = TypeVar("Model")

_KERNELS: Classes = {
    "Gaussian": (kernels.Gaussian, ("length_scale",)),
    "Exponential": (kernels.Exponential, ("length_scale",)),
    "Matern": (kernels.Matern, ("length_scale", "nu")),
    "InverseMultiquadric": (kernels.InverseMultiquadric, ("length_scale", "offset", "power")),
    "LaplacianL1": (kernels.LaplacianL1, ("length_scale",)),
    "Polynomial": (kernels.Polynomial, ("length_scale", "degree", "offset")),
    "Linear": (kernels.Linear, ("length_scale",)),
}
_LOSSES: Classes = {
    "Square": (losses.Square, ()),
    "Absolute": (losses.Absolute, ()),
    "Hinge": (losses.Hinge, ()),
    "Logistic": (losses.Logistic, ()),
    "Softmax": (losses.Softmax, ()),
    "Huber": (losses.Huber, ("delta",)),
    "EpsilonInsensitive": (losses.EpsilonInsensitive, ("epsilon",)),
    "Quantile": (losses.Quantile, ("level",)),
}
#: The fields of FitInfo, `loss` apart: the dtype, and the numbers of axes that each may have.
_INFO: Mapping[str, tuple[type, tuple[int, ...]]] = {
    "reg": (np.float64, (0,)),
    "effective_reg": (np.float64, (0,)),
    "intercept": (np.bool_, (0,)),
    "max_norm": (np.float64, (0,)),
    "weighted": (np.bool_, (0,)),
    "objective": (np.float64, (0,)),
    "converged": (np.bool_, (0,)),
    "stop_reason": (np.str_, (0,)),
    "n_iter": (np.int64, (0,)),
    "solver": (np.str_, (0,)),
    "rank": (np.int64, (0,)),
    "jitter": (np.float64, (0,)),
    "history": (np.float64, (1,)),
    "center_indices": (np.int64, (1,)),
    "residual": (np.float64, (0,)),
    "gap": (np.float64, (0,)),
    "multipliers": (np.float64, (1, 2)),
    "excess": (np.float64, (0,)),
}
#: Those that are left out of the file when they are None.
_OPTIONAL = {"max_norm", "center_indices", "residual", "gap", "multipliers", "excess"}


def write(
    path: FilePath,
    *,
    kernel: Kernel,
    centers: Points,
    weights: Array,
    intercept: Any,
    info: FitInfo | None,
) -> None:
    if isinstance(kernel, kernels.CustomKernel):
        raise TypeError(
            "a model with a CustomKernel cannot be saved, because the file would have to hold "
            "the function's code. Pickle the model, or store its centers, weights and intercept "
            "and rebuild it with KernelModel."
        )
    members = {
        "format": FORMAT,
        "version": VERSION,
        **_object_members("kernel", kernel, _KERNELS),
        **_center_members(centers),
        "weights": weights,
        "intercept": intercept,
        **({} if info is None else _info_members(info)),
    }
    # A zip file has no checksum of its directory, so a member could be lost without a trace.
    members["contents"] = sorted(members)
    with _replacing(path) as file:
        np.savez(file, **members)


def _object_members(key: str, value: Any, classes: Classes) -> Members:
    for name, (cls, parameters) in classes.items():
        if type(value) is cls:
            return {key: name} | {f"{key}.{p}": getattr(value, p) for p in parameters}
    raise TypeError(
        f"the model cannot be saved, because its {key} is a {type(value).__name__}, which is not "
        "one of the library's own classes. Pickle the model instead."
    )


def _center_members(centers: Points) -> Members:
    if is_dense(centers):
        return {"centers": centers}
    return {f"centers.{p}": getattr(centers, p) for p in ("data", "indices", "indptr", "shape")}


def _info_members(info: FitInfo) -> Members:
    members = _object_members("info.loss", losses._as_loss(info.loss), _LOSSES)
    for name, (dtype, _) in _INFO.items():
        if (value := getattr(info, name)) is not None:
            members[f"info.{name}"] = np.asarray(value, dtype)
    return members


@contextmanager
def _replacing(path: FilePath) -> Iterator[IO[bytes]]:
    """A new file that takes the place of `path`, or of what it links to, once it is whole."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a regular file, but {os.fspath(path)!r} does not")
    # Not tempfile, whose files only their owner can read.
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    try:
        with file:
            if target.exists():
                _copy_access(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(source: Path, draft: Path) -> None:
    """The group and the owner are set apart, because most users may give only the group."""
    shutil.copymode(source, draft)
    if hasattr(os, "chown"):
        status = source.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, owner, group)


def read(path: FilePath, build: Callable[..., Model]) -> Model:
    """The result of `build`, given the parts that `write` was given."""
    name = repr(os.fspath(path))
    foreign = f"{name} is not a model saved by rkhs_fast"
    with open(path, "rb") as file:
        if not (signature := file.read(2)):
            raise ValueError(f"{name} is empty")
        if signature != b"PK":
            raise ValueError(f"{foreign}: it is not an .npz archive")
        file.seek(0)
        with _as_damage(name):
            archive = np.load(file, allow_pickle=False)
            _check_members(archive.zip, os.fstat(file.fileno()).st_size)
            ours = "format" in archive.files and str(archive["format"]) == FORMAT
            version = _checked(archive["version"], "version", np.int64, (0,)) if ours else None
        if version is None:
            raise ValueError(f'{foreign}: it has no member "format" that says {FORMAT!r}')
        if version > VERSION:
            raise ValueError(
                f"{name} has format version {version}, but this release of rkhs_fast reads only "
                f"up to version {VERSION}. Upgrade rkhs_fast."
            )
        with _as_damage(name):
            if version < 1:
                raise ValueError(f"there is no format version {version}")
            return build(**_parts(dict(archive)))


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """What zipfile, NumPy and our validation raise about the bytes, as one error."""
    try:
        yield
    except MemoryError:
        raise
    except KeyError as error:
        raise ValueError(f"{name} is damaged or incomplete: no member {error}") from error
    except Exception as error:
        raise ValueError(f"{name} is damaged or incomplete: {error}") from error


def _check_members(archive: zipfile.ZipFile, size: int) -> None:
    """Nothing is unpacked or allocated on the word of a length that the file cannot back."""
    members, most = archive.infolist(), max(_EXPANSION * size, _HARMLESS)
    if (total := sum(member.file_size for member in members)) > most:
        raise ValueError(f"its {size} bytes claim to unpack to {total}")
    for member in members:
        # zipfile unpacks the other methods without regard to the stated length.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{member.filename} is compressed in a way that NumPy never uses")
    # NumPy may stop short of a member's end, which is where the checksum is tested.
    if (bad := archive.testzip()) is not None:
        raise ValueError(f"{bad} fails its checksum")
    for member in members:
        with archive.open(member) as file:
            if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
                continue
            short = file.read(2)[:1] == b"\x01"
            shape, _, dtype = (npy.read_array_header_1_0 if short else npy.read_array_header_2_0)(
                file
            )
        claimed = 0 if dtype.hasobject else abs(math.prod(shape)) * max(dtype.itemsize, 1)
        # An empty array's other axes size lists and intercepts. Only the centres' size nothing.
        extent = 0 if member.filename == "centers.npy" else 8 * math.prod(filter(None, shape))
        if claimed > member.file_size or extent > most:
            raise ValueError(
                f"{member.filename} claims the shape {shape}, but has {member.file_size} bytes"
            )


def _parts(members: Members) -> Members:
    if differing := {"contents", *members["contents"].tolist()} ^ set(members):
        raise ValueError(f"its members and its contents differ in {', '.join(sorted(differing))}")
    return {
        "kernel": _read_object(members, "kernel", _KERNELS),
        "centers": _read_centers(members),
        "weights": members["weights"],
        "intercept": members["intercept"],
        "info": _read_info(members) if "info.loss" in members else None,
    }


def _read_object(members: Members, key: str, classes: Classes) -> Any:
    if (name := str(members[key])) not in classes:
        raise ValueError(f"its {key} is the unknown {name!r}")
    cls, parameters = classes[name]
    return cls(**{p: members[f"{key}.{p}"].tolist() for p in parameters})


def _read_centers(members: Members) -> Points:
    if "centers" in members:
        return members["centers"]
    parts = tuple(members[f"centers.{p}"] for p in ("data", "indices", "indptr"))
    centers = sparse.csr_array(parts, shape=tuple(members["centers.shape"].tolist()))
    centers.check_format(full_check=True)  # native code follows these indices
    return centers


def _read_info(members: Members) -> FitInfo:
    fields: Members = dict.fromkeys(_OPTIONAL)
    for name, (dtype, axes) in _INFO.items():
        if (key := f"info.{name}") in members or name not in _OPTIONAL:
            fields[name] = _checked(members[key], key, dtype, axes)
    fields["history"] = tuple(fields["history"].tolist())
    return FitInfo(loss=losses._short_form(_read_object(members, "info.loss", _LOSSES)), **fields)


def _checked(array: Array, key: str, dtype: type, axes: tuple[int, ...]) -> Any:
    """The array, or its value if it has no axes."""
    if array.dtype.kind != np.dtype(dtype).kind or array.ndim not in axes:
        raise ValueError(f"its {key} has dtype {array.dtype} and shape {array.shape}")
    return array if array.ndim else array.item()

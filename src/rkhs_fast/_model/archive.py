"""Writes and reads the .npz format of everything that is saved, which docs/saving.md describes.

A file has a kind and named fields. Each field is stored as one or more arrays, the "members" of the
archive. A higher layer gives `write` its fields, and gives `read` a function that builds its object
from them. The contents of a format version never change once it is released.
"""

import io
import math
import os
import shutil
import time
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import IO, Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.lib import format as npy

from .. import kernels, losses
from .._native.types import Array, Points
from .._runtime.deferred import is_sparse, sparse
from .migrations import upgraded_members

FORMAT = "rkhs_fast.KernelModel"
VERSION = 4
#: Kernels may be nested at most this deep. A member's name holds the path to it, so the names grow
#: with the square of the depth, and reading takes a frame of Python's stack for each level.
MAX_NESTING = 256
#: `write` compresses nothing, but a file compressed later may unpack to this many times its size.
_MAX_EXPANSION = 100
#: Any file may unpack to this many bytes, however small it is.
_HARMLESS_BYTES = 1 << 24
_CSR_PARTS = ("data", "indices", "indptr", "shape")
#: A save writes a temporary file, the draft, and renames it when it is complete.
_DRAFT_NAME = ".rkhs_fast-{}.tmp"
#: A draft that has not been written to for this long belongs to a save that was killed.
_ABANDONED_SECONDS = 3600
#: Linux lists a process's open files here. A file without a name can be linked through its entry.
_OPEN_FILES = "/proc/self/fd"

File: TypeAlias = str | os.PathLike[str] | IO[bytes]
Result = TypeVar("Result")


def write(path: File, kind: str, fields: Mapping[str, Any]) -> None:
    """Save the fields to a file of this kind. A path is replaced atomically.

    A field is a number, a string, an array of either, a CSR matrix, a kernel, a loss, or a mapping
    of further fields. A field that is None is left out.
    """
    path = _as_file(path, "write")
    members = _members({"format": FORMAT, "version": VERSION, "kind": kind, **fields})
    # A zip file has no checksum of its directory, so a member could be lost without a trace.
    members["contents"] = np.array(sorted(members))
    with _replacing(path) if isinstance(path, str) else nullcontext(path) as file:
        np.savez(file, **members)


@dataclass(frozen=True)
class Fields:
    """The fields of a file that lie under a prefix.

    Asking for an absent field raises KeyError, which `read` reports as a damaged file.
    """

    members: Mapping[str, Array]
    prefix: str = ""

    @property
    def names(self) -> list[str]:
        inside = (key[len(self.prefix) :] for key in self.members if key.startswith(self.prefix))
        return list(dict.fromkeys(key.partition(".")[0] for key in inside))

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Array:
        """The array without any checks, for a constructor that validates it."""
        return self.members[self.prefix + name]

    def part(self, name: str) -> "Fields":
        """The fields that were written as the mapping `name`."""
        return Fields(self.members, f"{self.prefix}{name}.")

    def value(self, name: str, dtype: type, axes: tuple[int, ...] = (0,)) -> Any:
        """The field as an array, or as a Python scalar if it has no axes.

        Its dtype must be of the same kind as `dtype`, and its number of axes must be in `axes`.
        """
        array = self[name]
        if array.dtype.kind != np.dtype(dtype).kind or array.ndim not in axes:
            raise ValueError(
                f"its {self.prefix}{name} has dtype {array.dtype} and shape {array.shape}"
            )
        return array if array.ndim else array.item()

    def points(self, name: str) -> Points:
        if self.prefix + name in self.members:
            return self[name]
        *parts, shape = (self[f"{name}.{part}"] for part in _CSR_PARTS)
        matrix = sparse.csr_array((parts[0], parts[1], parts[2]), shape=tuple(shape.tolist()))
        matrix.check_format(full_check=True)  # native code follows these indices
        return matrix

    def kernel(self, name: str) -> Any:
        return self._object(name, kernels, 0)

    def loss(self, name: str) -> Any:
        return self._object(name, losses, 0)

    def _object(self, name: str, module: ModuleType, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise ValueError(f"its kernel is nested more than {MAX_NESTING} deep")
        cls = _public(module, title := str(self[name]))
        if cls is None or (names := cls._stored()) is None:
            raise ValueError(f"its {self.prefix}{name} is the unknown {title!r}")
        own, values = self.part(name), {}
        for field in names:
            if getattr(cls, field, ...) is None and field not in own:
                continue  # its default is None, which is never written
            is_part = field in getattr(cls, "_parts", ())
            values[field] = (
                own._object(field, module, depth + 1) if is_part else own[field].tolist()
            )
        return cls(**values)


def read(path: File, builders: Mapping[str, Callable[[Fields], Result]]) -> Result:
    """Open a file, and pass its fields to the builder for its kind.

    An error in the builder is reported as a damaged file.
    """
    path = _as_file(path, "read")
    name = repr(path) if isinstance(path, str) else "the file"
    with open(path, "rb") if isinstance(path, str) else nullcontext(path) as file:
        fields = _unpacked(file if file.seekable() else io.BytesIO(file.read()), name)
    with _as_damage(name):
        kind = fields.value("kind", np.str_)
        if kind in builders:
            return builders[kind](fields)
    raise ValueError(
        f"{name} is of the kind {kind!r}, but this function opens only "
        f"{', '.join(map(repr, builders))}. rkhs_fast.load opens models and Gaussian processes, "
        "and rkhs_fast.sklearn.load opens estimators."
    )


def _as_file(path: Any, method: str) -> str | IO[bytes]:
    if isinstance(path, str | bytes | os.PathLike):
        return os.fsdecode(path)
    if isinstance(path, io.TextIOBase) or not hasattr(path, method):
        raise TypeError(f"path must be a path or a file opened in binary mode, got {path!r}")
    return cast(IO[bytes], path)


def _members(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the fields to arrays named by dotted paths, such as "kernel.length_scale"."""
    members, waiting = {}, [(key, value, 0) for key, value in fields.items()]
    for key, value, depth in waiting:
        if isinstance(value, kernels.Kernel | losses.Loss):
            if depth > MAX_NESTING:
                raise ValueError(
                    f"the kernel cannot be saved, because it is nested more than {MAX_NESTING} "
                    "deep. Bracket a long sum in halves, or pickle the model instead."
                )
            members[key] = np.array(type(value).__name__)
            waiting += [(f"{key}.{n}", getattr(value, n), depth + 1) for n in _stored(key, value)]
        elif is_sparse(value):
            members |= {f"{key}.{name}": np.asarray(getattr(value, name)) for name in _CSR_PARTS}
        elif isinstance(value, Mapping):
            waiting += [(f"{key}.{name}", inner, depth) for name, inner in value.items()]
        elif value is not None:
            members[key] = np.asarray(value)
            if members[key].dtype.hasobject:
                raise TypeError(f"{key} cannot be saved, because it holds Python objects")
    return members


def _stored(key: str, value: kernels.Kernel | losses.Loss) -> tuple[str, ...]:
    """The names of the attributes to save for a kernel or loss. It raises if it cannot be saved."""
    name, names = type(value).__name__, value._stored()
    if names is None:
        raise TypeError(
            f"a model with a {name} cannot be saved, because the file would have to hold the "
            "function's code. Pickle the model, or store its centers, weights and intercept and "
            "rebuild it with KernelModel."
        )
    if type(value) not in (_public(kernels, name), _public(losses, name)):
        raise TypeError(
            f"the model cannot be saved, because its {key} is a {name}, which is not one of the "
            "library's own classes. Pickle the model instead."
        )
    return names


def _public(module: ModuleType, name: str) -> Any:
    return getattr(module, name) if name in module.__all__ else None


@contextmanager
def _replacing(path: str) -> Iterator[IO[bytes]]:
    """Yield a new file that replaces `path`, or the target of that link, once it is complete."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"path must name a regular file, but {path!r} does not")
    # tempfile is not used, because only their owner can read its files.
    draft = target.with_name(_DRAFT_NAME.format(os.urandom(16).hex()))
    if (unnamed := _unnamed_file(target.parent)) is None:
        _remove_abandoned(target.parent)
    try:
        file = unnamed or draft.open("xb")
    except OSError as error:
        raise OSError(error.errno, error.strerror, path) from None
    try:
        with file:
            if target.exists():
                _copy_access(target, Path(_OPEN_FILES, str(file.fileno())) if unnamed else draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
            if unnamed:
                # os.link follows the link in /proc only if it is given src_dir_fd. The path is
                # absolute, so the descriptor's value is ignored.
                os.link(f"{_OPEN_FILES}/{file.fileno()}", draft, src_dir_fd=file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _unnamed_file(folder: Path) -> IO[bytes] | None:
    """A file that vanishes with its process unless it is linked, or None if that is unsupported."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir(_OPEN_FILES):
        with suppress(OSError):
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _remove_abandoned(folder: Path) -> None:
    for draft in folder.glob(_DRAFT_NAME.format("[0-9a-f]" * 32)):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > _ABANDONED_SECONDS:
                draft.unlink()


def _copy_access(source: Path, draft: Path) -> None:
    """Copy the mode, group and owner. The last two are set apart, as few users may set an owner."""
    shutil.copymode(source, draft)
    if hasattr(os, "chown"):
        status = source.stat()
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(draft, owner, group)


def _unpacked(file: IO[bytes], name: str) -> Fields:
    foreign = f"{name} is not a model saved by rkhs_fast"
    start = file.tell()
    if not (signature := file.read(2)):
        raise ValueError(f"{name} is empty")
    if signature != b"PK":
        raise ValueError(f"{foreign}: it is not an .npz archive")
    size = file.seek(0, os.SEEK_END) - start
    file.seek(start)
    with _as_damage(name):
        archive = np.load(file, allow_pickle=False)
        _check_members(archive.zip, size)
        ours = "format" in archive.files and str(archive["format"]) == FORMAT
        version = Fields(archive).value("version", np.int64) if ours else None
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
        members = dict(archive)
        if odd := {"contents", *members["contents"].tolist()} ^ set(members):
            raise ValueError(f"its members and its contents differ in {', '.join(sorted(odd))}")
    return Fields(upgraded_members(members))


@contextmanager
def _as_damage(name: str) -> Iterator[None]:
    """Report any error from zipfile, NumPy or our validation as a ValueError for a damaged file."""
    try:
        yield
    except MemoryError:
        raise
    except KeyError as error:
        raise ValueError(f"{name} is damaged or incomplete: no member {error}") from error
    except Exception as error:
        raise ValueError(f"{name} is damaged or incomplete: {error}") from error


def _check_members(archive: zipfile.ZipFile, size: int) -> None:
    """Refuse sizes that the file is too small to hold, before anything is allocated for them."""
    members, limit = archive.infolist(), max(_MAX_EXPANSION * size, _HARMLESS_BYTES)
    if (total := sum(member.file_size for member in members)) > limit:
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
        # An empty array takes no bytes, but its other axes set the sizes of lists and intercepts,
        # so they are bounded too. The centres are exempt, as their shape allocates nothing.
        exempt = member.filename.endswith("centers.npy")
        extent = 0 if exempt else 8 * math.prod(filter(None, shape))
        if claimed > member.file_size or extent > limit:
            raise ValueError(
                f"{member.filename} claims the shape {shape}, but has {member.file_size} bytes"
            )

"""Modules that are imported when first used, because a prediction does not need them.

SciPy's take several times as long to import as NumPy does. A fork waits for such an import in
another thread, since the child would inherit the module's lock with no thread to release it.
"""

import functools
import importlib
import os
import sys
import threading
from contextlib import nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any

__all__ = [
    "blas",
    "cached_property",
    "distance",
    "imported",
    "is_sparse",
    "linalg",
    "sparse",
    "special",
]

_changed = threading.Condition()
_importers: list[int] = []


def imported(name: str) -> ModuleType:
    try:
        with _changed:
            _importers.append(threading.get_ident())
        return importlib.import_module(name)
    finally:
        with _changed:
            _importers.remove(threading.get_ident())
            _changed.notify_all()


class _Deferred:
    def __init__(self, name: str) -> None:
        self._name = name
        self._module: ModuleType | None = None

    def __getattr__(self, attribute: str) -> Any:
        if self._module is None:
            self._module = imported(self._name)
        return getattr(self._module, attribute)


if TYPE_CHECKING:
    from scipy import linalg, sparse, special
    from scipy.spatial import distance

    from .._native import blas
else:
    blas = _Deferred("rkhs_fast._native.blas")
    distance = _Deferred("scipy.spatial.distance")
    linalg = _Deferred("scipy.linalg")
    sparse = _Deferred("scipy.sparse")
    special = _Deferred("scipy.special")


if TYPE_CHECKING or sys.version_info >= (3, 12):
    from functools import cached_property
else:

    class cached_property(functools.cached_property):
        """As in Python 3.12: without the lock that all instances share, which a fork can orphan."""

        def __init__(self, function):
            super().__init__(function)
            self.lock = nullcontext()


def is_sparse(value: Any) -> bool:
    """Nobody can hold a sparse matrix before SciPy's module is imported."""
    return "scipy.sparse" in sys.modules and sparse.issparse(value)


def _before_fork() -> None:
    _changed.acquire()
    _changed.wait_for(lambda: set(_importers) <= {threading.get_ident()})


def _after_fork_in_child() -> None:
    global _changed
    _changed = threading.Condition()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _changed.release(),
        after_in_child=_after_fork_in_child,
    )

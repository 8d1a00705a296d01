"""Saving and loading an estimator's parameters and fitted state, without a pickle.

The plain values are stored as one JSON text. Arrays, kernels and the like are separate members of
the archive, which the text refers to by name.
"""

import importlib
import json
from typing import Any

import numpy as np
from sklearn.gaussian_process import kernels as gp_kernels
from sklearn.utils.validation import check_is_fitted

from .._model import KernelModel, LocalModel, archive
from .._model.migrations import upgraded_estimator
from .._runtime.deferred import is_sparse, sparse
from .._runtime.frames import by_name
from ..kernels import Kernel
from ..losses import _UNSAVED, Loss
from ._gp_kernels import GPKernel

#: A file may name only these of NumPy's bit generators.
_GENERATORS = "MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"


class Saved:
    """Gives an estimator `save`, and upgrades the pickles of earlier releases."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(upgraded_estimator(type(self), state))  # type: ignore[misc]

    def save(self, path: archive.File) -> None:
        """Write the fitted estimator to a file that :func:`rkhs_fast.sklearn.load` reads.

        The file holds no pickle.

        Parameters
        ----------
        path : str, path-like or binary file
            As in :meth:`rkhs_fast.KernelModel.save`.

        Raises
        ------
        TypeError
            If the estimator is of a subclass, or has a kernel or parameter that is a function.
        """
        check_is_fitted(self)
        if _public(name := type(self).__name__) is not type(self):
            raise TypeError(
                f"a {name} cannot be saved, because it is a subclass; pickle it instead"
            )
        members: dict[str, Any] = {}
        text = json.dumps(_state_of(self, members))
        archive.write(path, "estimator", {"estimator": name, "state": text, "members": members})


def _state_of(estimator: Any, members: dict[str, Any]) -> dict[str, Any]:
    # Requests for metadata belong to the pipeline that the estimator was fitted in.
    passing = "_metadata_request", "_coders"
    state = {key: value for key, value in vars(estimator).items() if key not in passing}
    if "centers" in state:  # a frame is saved as an array, which goes by position
        state["centers"] = by_name(state["centers"], state.get("_feature_names"), "centers")
    return {key: _encoded(value, key, members) for key, value in state.items()}


def load(path: archive.File) -> Any:
    """Read an estimator that its ``save`` wrote. Nothing in the file is unpickled or run.

    Parameters
    ----------
    path : str, path-like or binary file

    Returns
    -------
    estimator
        A fitted estimator of the class that was saved.

    Raises
    ------
    ValueError
        If the file is damaged, is not a saved estimator, or has a newer format.

    Examples
    --------
    >>> import io
    >>> from rkhs_fast.sklearn import KernelClassifier
    >>> KernelClassifier().fit([[0], [1], [8], [9]], list("aabb")).save(file := io.BytesIO())
    >>> load(io.BytesIO(file.getvalue())).predict([[8.5]]).tolist()
    ['b']
    """
    return archive.read(path, {"estimator": _loaded})


def _public(name: str) -> Any:
    """The estimator class that the package exports under this name, or None."""
    package = importlib.import_module("rkhs_fast.sklearn")
    found = getattr(package, name) if name in package.__all__ else None
    return found if isinstance(found, type) and issubclass(found, Saved) else None


def _loaded(file: archive.Fields) -> Any:
    state = json.loads(file.value("state", np.str_))
    return _restored(file.value("estimator", np.str_), state, file.part("members"))


def _restored(name: str, state: dict[str, Any], members: archive.Fields) -> Any:
    if (cls := _public(name)) is None:
        raise ValueError(f"its estimator is the unknown {name!r}")
    estimator = cls()
    for key, value in state.items():
        if key.startswith("__") or callable(getattr(cls, key, None)):
            raise ValueError(f"its state has the unknown entry {key!r}")
        vars(estimator)[key] = _decoded(value, members)
    vars(estimator).update(upgraded_estimator(cls, vars(estimator)))
    check_is_fitted(estimator)
    return estimator


def _encoded(value: Any, name: str, members: dict[str, Any]) -> Any:
    """A plain value as it is, and anything else as a list that begins with its kind.

    What JSON cannot hold is added to `members`, and the list gives its key.
    """

    def each(values: Any) -> list[Any]:
        return [_encoded(inner, name, members) for inner in values]

    def member(kind: str, field: Any) -> list[str]:
        members[key := f"{name}_{len(members)}"] = field
        return [kind, key]

    match value:
        case np.ndarray() if value.dtype.hasobject:
            return ["objects", value.shape, *each(value.ravel())]
        case np.ndarray() | np.generic():
            return member("array" if isinstance(value, np.ndarray) else "scalar", value)
        case None | bool() | int() | float() | str():
            return value
        case list() | tuple():
            return ["list" if isinstance(value, list) else "tuple", *each(value)]
        case dict():
            return ["dict", *each(value.items())]
        case KernelModel() | LocalModel():
            return member("local" if isinstance(value, LocalModel) else "model", value._saved())
        case Saved():
            return ["estimator", type(value).__name__, _state_of(value, members)]
        case Kernel():
            return member("kernel", value)
        case Loss():
            return _UNSAVED if value._stored() is None else member("loss", value)
        case np.random.RandomState():
            return ["RandomState", *each(value.get_state())]
        case np.random.Generator():
            return ["Generator", *each([value.bit_generator.state])]
        case GPKernel():
            return ["GPKernel", *each([value.kernel])]
        case gp_kernels.Kernel() if getattr(gp_kernels, type(value).__name__, None) is type(value):
            return ["gp_kernel", type(value).__name__, *each([value.get_params(deep=False)])]
    if is_sparse(value):
        return member("sparse", sparse.csr_array(value))
    if hasattr(value, "__array__"):
        return _encoded(np.asarray(value), name, members)
    raise TypeError(
        f"the estimator cannot be saved, because its {name} holds a {type(value).__name__}, which "
        "only a pickle can store"
    )


def _decoded(value: Any, members: archive.Fields) -> Any:
    if not isinstance(value, list):
        return value

    def each(values: list[Any]) -> list[Any]:
        return [_decoded(inner, members) for inner in values]

    match value:
        case ["objects", shape, *entries]:
            return np.fromiter(each(entries), object).reshape(shape)
        case ["array" | "scalar" as kind, key]:
            return members[key][()] if kind == "scalar" else members[key]
        case ["list" | "tuple" | "dict" as kind, *entries]:
            return {"list": list, "tuple": tuple, "dict": dict}[kind](each(entries))
        case ["model" | "local" as kind, key]:
            return (LocalModel if kind == "local" else KernelModel)._loaded(members.part(key))
        case ["kernel" | "loss" as kind, key]:
            return members.kernel(key) if kind == "kernel" else members.loss(key)
        case ["estimator", name, state]:
            return _restored(name, state, members)
        case ["sparse", key]:
            return members.points(key)
        case ["RandomState", *state]:
            (legacy := np.random.RandomState()).set_state(tuple(each(state)))
            return legacy
        case ["Generator", state]:
            if (state := _decoded(state, members))["bit_generator"] in _GENERATORS:
                (bits := getattr(np.random, state["bit_generator"])()).state = state
                return np.random.Generator(bits)
        case ["GPKernel", kernel]:
            return GPKernel(_decoded(kernel, members))
        case ["gp_kernel", name, parameters]:
            if issubclass(cls := getattr(gp_kernels, name), gp_kernels.Kernel):
                return cls(**_decoded(parameters, members))
    raise ValueError(f"its state has a value of the unknown form {value[:2]}")

"""Opens the pickles and files of earlier releases. All code for that purpose is here.

A pickle names each object's class by its module. Public classes now give their public module, but
releases 0.1 and 0.2 gave private ones, so `_OldModules` serves the names that are gone. The
functions here bring the state of an object, or the members of a file, to the present form.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, cast

import numpy as np

from .._runtime.deferred import imported

Attributes = dict[str, Any]

#: For each module that is gone, this gives the present path of each class that a pickle can hold.
_MOVED = {
    "_certificate.bound": {"Certificate": "_api.Certificate"},
    "_exact.factorization": {"Factorization": "_api.Factorization"},
    "_exact.path": {"ExactPath": "_solvers.exact.path.ExactPath"},
    "_exact.system": {"System": "_solvers.exact.system.KernelSystem"},
    "_fit.objective": {"Evaluation": "_api.Evaluation", "UnitObjective": "_api.UnitObjective"},
    "_fit.path": {"RegPath": "_api.RegPath"},
    "_problem.dask_rows": {
        "DaskRows": "_data.dask_rows.DaskRows",
        "_Place": "_data.dask_rows._Place",
        "_Reader": "_data.dask_rows._ChunkReader",
        "_Survey": "_data.dask_rows._Survey",
    },
    "_problem.problem": {"Problem": "_data.problem.Problem"},
    "_problem.rows": {"Rows": "_data.rows.Rows"},
    "_problem.scatter": {"Scatter": "_data.rows.Scatter"},
    "_problem.targets": {"Moments": "_data.rows.Moments"},
    "_units.basis": {"Basis": "_solvers.weights.basis.Basis"},
    "_units.spectrum": {"Spectrum": "_solvers.weights.path.Spectrum"},
    "_weights.basis": {"Basis": "_solvers.weights.basis.Basis"},
    "_weights.spectrum": {"Spectrum": "_solvers.weights.path.Spectrum"},
    "bounds._condition": {"Condition": "bounds.Condition"},
    "bounds._design": {"HypothesisError": "bounds.HypothesisError"},
    "bounds._general": {"GeneralRate": "bounds.GeneralRate"},
    "bounds._solution": {"SolutionBounds": "bounds.SolutionBounds"},
    "theory._mercer": {"MercerSpectrum": "theory.MercerSpectrum"},
}
_GONE_PACKAGES = "_exact", "_fit", "_problem", "_units", "_weights"

#: These are the values for the last fields of named tuples, which release 0.1 lacked.
_LATER_FIELDS = {
    "Basis": (0, 0.0, np.empty(0)),
    "Moments": (np.array(-1e300), np.array(1e300)),
}


def upgraded_members(members: Attributes) -> Attributes:
    """A file's members in the present format. Version 1 held only models, and had no "kind"."""
    return members | {"kind": np.array("model")} if members["version"] == 1 else members


def upgraded_estimator(cls: type, state: Attributes) -> Attributes:
    """The saved state of a scikit-learn estimator, with the attributes added since filled in."""
    kinds = {base.__name__ for base in cls.__mro__}
    later = Attributes()
    if "KernelEstimator" in kinds:
        later |= {"max_time": None, "method": "auto", "progress": "auto"}
    if "KernelEstimator" in kinds and "model_" in state:
        later |= {"encoder_": None, "ignored_columns_": []}
    if "KernelRegressor" in kinds and "model_" in state:
        later["_bars"] = None
    if "KernelClassifier" in kinds and "model_" in state:
        # Release 0.1 had probabilities only where the scores are their logarithms.
        log_odds = _present("_api.estimators.gives_log_odds")(state["loss"])
        later |= {"_slope": 1.0 if log_odds else None, "_bias": 0.0}
    return later | state


def _upgraded_problem(state: Attributes) -> Attributes:
    return state | {"trend": _present("_data.trend.as_trend")(state.pop("intercept"))}


def _upgraded_factorization(state: Attributes) -> Attributes:
    return {"_asked": state["_system"].noise, "_names": None} | state


_UPGRADES: dict[str, Callable[[Attributes], Attributes]] = {
    "Factorization": _upgraded_factorization,
    "MercerSpectrum": lambda state: {"_names": None} | state,
    "Problem": _upgraded_problem,
}


def _present(path: str) -> Any:
    module, _, name = f"rkhs_fast.{path}".rpartition(".")
    return getattr(imported(module), name)


def _stand_in(name: str, cls: Any) -> type:
    """The class that an old pickle instantiates. Its instances become instances of `cls`."""
    if name in _LATER_FIELDS:

        def completed(_: type, *fields: Any) -> Any:
            missing = len(cls._fields) - len(fields)
            return cls(*fields, *_LATER_FIELDS[name][:missing])

        return type(name, (), {"__new__": completed})
    if name in _UPGRADES:

        def upgrade(self: Any, state: Attributes) -> None:
            vars(self).update(_UPGRADES[name](state))
            self.__class__ = cls

        return type(name, (), {"__setstate__": upgrade})
    return cast(type, cls)


class _OldModules:
    """An import finder and loader for the modules that are gone. Python tries it last."""

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> Any:
        package, _, name = fullname.partition(".")
        if package != "rkhs_fast" or not (name in _MOVED or name in _GONE_PACKAGES):
            return None
        return ModuleSpec(fullname, cast(Any, self), is_package=name in _GONE_PACKAGES)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for name, path in _MOVED.get(module.__name__.partition(".")[2], {}).items():
            setattr(module, name, _stand_in(name, _present(path)))


sys.meta_path.append(_OldModules())

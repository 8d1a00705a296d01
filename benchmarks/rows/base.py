"""What a row is, and the figures that it reports."""

import operator
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..measure import dgemm_rate, duration

_RELATIONS = {
    ">=": operator.ge,
    ">": operator.gt,
    "<=": operator.le,
    "<": operator.lt,
    "=": operator.eq,
}


class Target(NamedTuple):
    relation: str
    bound: float

    def __str__(self):
        return f"{self.relation} {self.bound:g}"

    def met_by(self, value):
        return bool(_RELATIONS[self.relation](value, self.bound))


def at_least(bound):
    return Target(">=", bound)


def at_most(bound):
    return Target("<=", bound)


@dataclass(frozen=True)
class Figure:
    """`target` must be reached and `aim` is a further goal. A missed `check` is a wrong answer."""

    label: str
    value: float
    target: Target | None = None
    aim: Target | None = None
    details: str = ""
    check: bool = False

    @property
    def wrong(self):
        return self.check and not self.target.met_by(self.value)


class Row(ABC):
    """One piece of work. Making a row only stores its arguments; `setup` prepares its inputs."""

    #: The module of a peer that the `bench` extra does not install. asv leaves such rows out.
    needs = None
    #: Whether the row takes minutes.
    long = False
    #: How many calls make one timing, for a call too short to time alone.
    calls = 1
    #: The unit of ``score(result)``, if the row has that method for asv to track.
    unit = None

    @abstractmethod
    def setup(self):
        """Everything that is not timed."""

    @abstractmethod
    def ours(self):
        """The call that asv and the comparison measure."""

    @abstractmethod
    def figures(self):
        """Measure, and yield each Figure: first the checks of the answer, then the speeds."""


def agreement(ours, theirs, tolerance, label="largest difference"):
    if np.shape(ours) != np.shape(theirs):
        raise ValueError(f"the answers have shapes {np.shape(ours)} and {np.shape(theirs)}")
    return Figure(label, float(np.abs(ours - theirs).max()), at_most(tolerance), check=True)


def speedup(peer, ours, theirs, target=None, aim=None):
    """From our seconds and the peer's."""
    details = f"{duration(ours)} against {duration(theirs)}"
    return Figure(f"speed / {peer}", theirs / ours, target, aim, details)


def slowdown(label, ours, other, most):
    details = f"{duration(ours)} against {duration(other)}"
    return Figure(f"time / {label}", ours / other, at_most(most), details=details)


def against_dgemm(seconds, flops, label, target, aim=None):
    rate, best = flops / seconds, dgemm_rate()
    details = f"{duration(seconds)}: {rate / 1e9:.3g} against {best / 1e9:.3g} GFLOP/s"
    return Figure(label, rate / best, target, aim, details)


def about(timing):
    """A fit in a few words."""
    model, info = timing.result, timing.result.info
    return (
        f"{duration(timing.seconds)}, {model.n_units} units, reg {info.reg:.2g}, "
        f"{info.n_iter} iterations of {info.solver}, stopped by {info.stop_reason}"
    )

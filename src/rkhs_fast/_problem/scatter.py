"""The mean and spread of y, in a form that can be summed over blocks of rows."""

from dataclasses import dataclass

import numpy as np

from .._native.types import Array


@dataclass(frozen=True)
class Scatter:
    """The weight, mean, sum of squared deviations and range of some rows. Adding never cancels."""

    mass: float
    mean: Array
    squares: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, p: Array, y: Array) -> "Scatter":
        mass, counted = float(p.sum()), y if p.all() else y[p > 0]
        ends = counted.min(axis=0, initial=np.inf), counted.max(axis=0, initial=-np.inf)
        p = p / (mass or 1.0)
        rough = np.einsum("i,ij", p, y)
        y = y - rough
        shift, squares = np.einsum("i,ij", p, y), np.einsum("i,ij,ij->j", p, y, y)
        with np.errstate(over="ignore", invalid="ignore"):  # a robust fit clips such a y first
            return cls(mass, rough + shift, mass * np.maximum(squares - shift**2, 0), *ends)

    def __add__(self, other: "Scatter") -> "Scatter":
        light, heavy = sorted([self, other], key=lambda part: part.mass)
        if not light.mass:
            return heavy
        mass, gap = light.mass + heavy.mass, light.mean - heavy.mean
        share = light.mass / mass
        squares = light.squares + heavy.squares + heavy.mass * share * gap**2
        ends = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Scatter(mass, heavy.mean + share * gap, squares, *ends)

    def reweighted(self, factor: float) -> "Scatter":
        return Scatter(factor * self.mass, self.mean, factor * self.squares, self.low, self.high)

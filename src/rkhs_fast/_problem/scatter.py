"""The mean and spread of y, in a form that can be summed over blocks of rows."""

from dataclasses import dataclass

import numpy as np

from .._types import Array


@dataclass(frozen=True)
class Scatter:
    """The weight, mean and sum of squared deviations of some rows. Adding two never cancels."""

    mass: float
    mean: Array
    squares: Array

    @classmethod
    def of(cls, p: Array, y: Array) -> "Scatter":
        mass = float(p.sum())
        p = p / (mass or 1.0)
        rough = np.einsum("i,ij", p, y)
        y = y - rough
        shift, squares = np.einsum("i,ij", p, y), np.einsum("i,ij,ij->j", p, y, y)
        return cls(mass, rough + shift, mass * np.maximum(squares - shift**2, 0))

    def __add__(self, other: "Scatter") -> "Scatter":
        light, heavy = sorted([self, other], key=lambda part: part.mass)
        if not light.mass:
            return heavy
        mass, gap = light.mass + heavy.mass, light.mean - heavy.mean
        share = light.mass / mass
        between = heavy.mass * share * gap**2
        return Scatter(mass, heavy.mean + share * gap, light.squares + heavy.squares + between)

    def reweighted(self, factor: float) -> "Scatter":
        return Scatter(factor * self.mass, self.mean, factor * self.squares)

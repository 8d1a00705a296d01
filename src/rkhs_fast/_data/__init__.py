"""A validated problem, the sums over its rows, and the way from a solver's result to a model."""

from .problem import Problem, Solution
from .rows import Rows, Source
from .settings import Monitor, Settings, State
from .trend import Trend

__all__ = ["Monitor", "Problem", "Rows", "Settings", "Solution", "Source", "State", "Trend"]

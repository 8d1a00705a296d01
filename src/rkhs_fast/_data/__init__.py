"""What solvers take and return: a validated problem, its rows, the settings and a solution."""

from .problem import Problem, Solution
from .rows import Rows, Source
from .settings import Monitor, Settings, State
from .trend import Trend

__all__ = ["Monitor", "Problem", "Rows", "Settings", "Solution", "Source", "State", "Trend"]

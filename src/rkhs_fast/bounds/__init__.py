"""A-priori bounds: what is known about models of n units before any is fitted.

They follow V. Kůrková and M. Sanguineti (2005), "Learning with generalization capability by kernel
methods of bounded complexity". Where a docstring cites a theorem or an equation, it uses the
numbering of that paper's 2004 preprint. The bounds are guarantees, and far too loose for choosing a
number of units: :func:`rkhs_fast.certify` is for that.

In the formulas, E is the regularised objective and g is its exact minimiser. The excess of f is
E(f) - E(g). p holds the rows' weights, P = diag(p), and s^2 is the largest K(x, x) over the rows.
"""

from ._approximation import compression_bound, maurey_jones_barron, variation
from ._inputs import HypothesisError
from ._methods import METHODS, rate
from ._moduli import Modulus, modulus_of_continuity, modulus_of_convexity, pointwise_distance
from ._rate import GeneralRate, Rate, general_rate
from ._spectrum import Condition, SolutionBounds, condition, solution_bounds

__all__ = [
    "METHODS",
    "Condition",
    "GeneralRate",
    "HypothesisError",
    "Modulus",
    "Rate",
    "SolutionBounds",
    "compression_bound",
    "condition",
    "general_rate",
    "maurey_jones_barron",
    "modulus_of_continuity",
    "modulus_of_convexity",
    "pointwise_distance",
    "rate",
    "solution_bounds",
    "variation",
]

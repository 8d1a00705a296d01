"""The library's warnings."""

import sys
import warnings


class ConvergenceWarning(UserWarning):
    """A solver reached its cap on iterations or units before its tolerance."""

    __module__ = "rkhs_fast"


class AccuracyWarning(UserWarning):
    """Rounding limits the answer, or the problem is degenerate. The message says how."""

    __module__ = "rkhs_fast"


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into the library."""
    frame, level = sys._getframe(), 1
    inner = ("rkhs_fast", "contextlib")
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in inner:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)

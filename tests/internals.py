"""The private methods of kernels and losses, for the tests of those building blocks.

No other test names them.
"""

import rkhs_fast as rf


def columns_of(kernel, centers, *dtype):
    """K(., centers), as the solvers hold it."""
    return kernel._columns(centers, *dtype)


def dimension(kernel, d):
    """A bound on the rank of the kernel's Gram matrices, for d features."""
    return kernel._dimension(d)


def as_loss(loss):
    """The object for a loss that may be given by its name."""
    return getattr(rf.losses, loss.title())() if isinstance(loss, str) else loss


def pointwise_of(loss):
    """What computes a loss's values, slopes and curvatures."""
    return as_loss(loss)._pointwise()


def dual(loss, alpha, y):
    """The minimum over f of V(f, y) + alpha f, entry by entry."""
    return loss._dual(alpha, y)


def feasible(loss, alpha, y):
    """Multipliers near alpha at which the dual is finite."""
    return loss._feasible(alpha, y)


def balanced(loss, alpha, y):
    """Feasible multipliers changed so that their mean is zero."""
    up, down = alpha.clip(min=0).mean(axis=0), (-alpha).clip(min=0).mean(axis=0)
    return loss._balanced(alpha, y, up, down, y.mean(axis=0))

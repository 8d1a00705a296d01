"""One-vs-one classification: scores for k classes from a model with an output for each pair.

The pairs come in the order (0, 1), (0, 2), ..., and an output is positive for its second class.
"""

from collections.abc import Iterator

import numpy as np

from .._native.types import Array
from .._runtime.deferred import special


def scores_from_pairs(f: Array, k: int, rule: str) -> Array:
    """A score for each class, by pairwise coupling if `rule` is "odds" and otherwise by voting.

    Coupling reads the outputs as log-odds, and gives ln p_i for p_i = 1 / sum_j (p_j / p_i).

    In voting, the first of the classes with most votes wins, as in LIBSVM and kernlab. The margins
    never change the winner. They only order the rows within a class, for ROC curves.
    """
    scores = np.empty((len(f), k))
    for label, margins in enumerate(_margins_by_class(f, k)):
        if rule == "odds":
            scores[:, label] = -np.logaddexp(0, special.logsumexp(-margins, axis=1))
        else:
            total = margins.sum(axis=1)
            scores[:, label] = (margins > 0).sum(axis=1)
            scores[:, label] += (total / (3 * (np.abs(total) + 1)) - label) / k
    return scores


def worst_margins(f: Array, k: int) -> Array:
    """Each class's smallest margin. It is positive only for a class that beats all the others."""
    return np.column_stack([margins.min(axis=1) for margins in _margins_by_class(f, k)])


def pair_matrix(k: int) -> Array:
    """The matrix that turns one-vs-rest labels, which are -1 or +1, into labels for the pairs."""
    first, second = np.triu_indices(k, 1)
    return np.asarray((np.eye(k)[:, second] - np.eye(k)[:, first]) / 2)


def _margins_by_class(f: Array, k: int) -> Iterator[Array]:
    """For each class in turn, its margins over the others."""
    first, second = np.triu_indices(k, 1)
    return (np.hstack([f[:, second == label], -f[:, first == label]]) for label in range(k))

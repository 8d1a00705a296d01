"""Regression on strings: a k-mer spectrum kernel through CustomKernel.

Random DNA scores 1 for each "GATA" in it and -1 for each "CCGG". The kernel only counts the
substrings that two sequences share, and the fit finds which ones matter.
"""

from collections import Counter
from functools import cache
from itertools import product

import numpy as np
from scipy import sparse

import rkhs_fast as rf

WORDS = {"".join(letters): index for index, letters in enumerate(product("ACGT", repeat=4))}


@cache
def spectrum(text):
    """How often each word of four letters occurs, by the word's index."""
    return Counter(WORDS[text[start : start + 4]] for start in range(len(text) - 3))


def spectra(rows):
    entries = [(i, *entry) for i, (text,) in enumerate(rows) for entry in spectrum(text).items()]
    row, word, count = np.transpose(entries)
    return sparse.csr_array((count, (row, word)), shape=(len(rows), len(WORDS)))


def shared_words(A, B):
    """A and B are blocks of rows of X, each row holding one string."""
    return spectra(A) @ spectra(B).T


rng = np.random.default_rng(0)
texts = ["".join(rng.choice(list("ACGT"), rng.integers(40, 80))) for _ in range(1000)]
X = np.array(texts)[:, None]
y = np.array([text.count("GATA") - text.count("CCGG") for text in texts]) + rng.normal(0, 0.1, 1000)

model = rf.fit_exact(X[:800], y[:800], rf.CustomKernel(shared_words), reg="auto")
error = np.sqrt(np.mean((model.predict(X[800:]) - y[800:]) ** 2))
print(f"test RMSE {error:.3f}, against {y[800:].std():.3f} for a constant; the noise is 0.1")

effects = dict(zip(WORDS, model.predict([[word] for word in WORDS]), strict=True))
for word in sorted(effects, key=lambda word: -abs(effects[word]))[:4]:
    print(f"{word} {effects[word]:+.2f}")

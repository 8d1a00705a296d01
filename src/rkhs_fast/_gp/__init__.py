"""Gaussian processes and their posteriors, exact and variational.

Start at `process.py`, which holds the fitted process. Its kernel and noise are learned in
`_selection`.
"""

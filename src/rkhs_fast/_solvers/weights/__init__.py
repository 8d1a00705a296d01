"""Convex solvers for the weights of given centres.

Such a model is also known as Nystrom regression or the subset of regressors, and its centres as
landmarks or inducing points. `solve.solve_weights` is the entry point.
"""

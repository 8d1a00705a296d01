"""Solvers over the whole RKHS, with one unit for each row of data.

`solve.solve_exact` is the entry point, and chooses among them by the loss.
"""

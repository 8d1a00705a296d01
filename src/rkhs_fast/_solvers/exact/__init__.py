"""Solvers over the whole RKHS, with one unit per row of data."""

"""Convex solvers: `exact` has a unit for every row, and `weights` solves for given centres."""

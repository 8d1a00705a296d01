"""Convex solvers for the weights of given centres."""

"""Solvers for models of n units."""

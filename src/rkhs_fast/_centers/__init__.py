"""Choosing the centres of an n-unit model, and moving them to lower the objective E.

Start at `solve.py`, which is a whole n-unit fit.
"""

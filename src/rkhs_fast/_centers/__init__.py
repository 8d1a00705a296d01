"""Choosing and moving centres. `solve.py` is a whole n-unit fit."""

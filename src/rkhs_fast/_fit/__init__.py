"""The front doors: they validate, choose solvers and warn, and hold no maths."""

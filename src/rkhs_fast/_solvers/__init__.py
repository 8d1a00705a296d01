"""The convex solvers, which find a model's weights for a fixed kernel.

The solvers in `exact` put a unit on every row, and those in `weights` use given centres. The
modules at this level hold what both kinds need.
"""

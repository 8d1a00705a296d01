"""Gaussian processes: their posteriors, exact and variational."""

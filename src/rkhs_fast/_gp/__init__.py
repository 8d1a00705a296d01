"""Gaussian processes: posteriors, exact and variational, and the search for their prior."""

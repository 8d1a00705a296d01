"""Model selection, in four steps: prepare a sample, learn by the likelihood, judge, calibrate."""

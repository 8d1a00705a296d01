"""Turning a raw table into numbers.

`reading` gives each column of any library's table one plain form. `rules` learns how each column
becomes features, with the target means of `target_means`, and `onnx_rules` writes the same in ONNX.
`effects` varies one column for a plot. `rkhs_fast.sklearn.TableEncoder` is the front door.
"""

"""Fitting local models. Start reading at `fit.solve_local`.

`layout` places the cells, `probes` holds rows out to judge them, and `reweighting` turns any loss
into square-loss solves. `process` is the Gaussian process whose mean is a local model.
"""

"""Fitting local models. Start reading at `fit.solve_local`.

`planning` gathers the rows and chooses the kernel. `layout` places the cells and the coarse model's
centres, to which `directions` may add. `probes` holds rows out to judge the cells, `reweighting`
turns any loss into square-loss solves, and `workers` runs those on Dask. `process` is the Gaussian
process whose mean is a local model.
"""

"""Model selection: choosing a kernel and reg from the data, and calibrating the fitted model.

It has four steps, which docs/tuning.md explains. Start reading at `search.select_model`.

- Prepare a bounded sample in standard units: `records`, `replicates` and `blocks`.
- Learn kernels by the marginal likelihood: `forms`, `learner`, `likelihood`, `bound` and `prior`.
- Judge them by their loss on left-out rows: `judge`, `leave_one_out` and `cross_validation`.
- Calibrate the fitted model: `error_bars` and `probabilities`.

`search` runs the first three steps for `tune` and the estimators, and keeps its log in `trials`.
`process` runs the steps for `fit_gp`. `units` and `unit_kernel` make the choices of `fit_units`,
and `time_limit` scales a fit down to its `max_time`.
"""

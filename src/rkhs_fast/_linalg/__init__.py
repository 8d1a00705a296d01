"""Linear algebra, optimisation and statistics on plain arrays.

Callers must be inside `serial_blas`, because this code runs BLAS on the library's own threads.
"""

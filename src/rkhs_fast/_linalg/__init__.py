"""Linear algebra and optimisation on plain arrays. Callers hold `serial_blas`."""

"""The benchmarks: asv suites, and scripts that compare with other libraries."""

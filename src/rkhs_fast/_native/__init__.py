"""Compiled code: serial, free of the GIL, and trusting of its callers."""

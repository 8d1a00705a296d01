"""Threads, memory, validation and warnings: what every call needs and no solver sees."""

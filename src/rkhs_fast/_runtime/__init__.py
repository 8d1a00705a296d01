"""Threads, memory, validation and progress: what every call needs and no solver sees."""

"""Services that every call needs: threads, memory limits, input validation and warnings."""

"""Runs the real service under faults and sustained load. See `python -m tools.soak --help`."""

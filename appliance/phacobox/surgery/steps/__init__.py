"""The steps of an operation: detected offline or online, or read from a table."""

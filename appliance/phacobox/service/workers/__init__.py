"""The service's worker processes."""

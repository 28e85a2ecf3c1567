"""Statistics across cases."""

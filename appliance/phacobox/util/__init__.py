"""Helpers with no knowledge of the product."""

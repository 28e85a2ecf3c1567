"""Refits the model to a clinic's data. Only this package imports statistics libraries."""

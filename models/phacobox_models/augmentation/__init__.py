"""Generates training scenes from labelled frames."""

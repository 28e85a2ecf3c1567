"""Computes findings from observations, with no video, inference, database or web dependency."""

"""Fits and scores the step model, and measures the motion metrics."""

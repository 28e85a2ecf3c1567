"""Measures the signs of three complications in one image of an eye."""

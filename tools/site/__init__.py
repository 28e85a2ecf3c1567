"""Measurements and screenshots of the web interface."""

"""Possible complications: risk scores, flags and their verification."""

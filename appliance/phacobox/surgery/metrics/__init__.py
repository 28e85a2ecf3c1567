"""Skill metrics."""

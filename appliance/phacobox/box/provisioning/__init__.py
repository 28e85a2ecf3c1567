"""Configures a unit from a provisioning file."""

"""Views for the unit's settings."""

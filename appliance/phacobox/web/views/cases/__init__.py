"""Views for cases."""

"""Views for labelling frames."""

"""Case detection in live video."""

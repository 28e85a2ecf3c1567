"""Live video input and segment recording."""

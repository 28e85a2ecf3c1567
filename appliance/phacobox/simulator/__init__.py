"""A synthetic cataract operation with known tips and steps, for the demo and the tests."""

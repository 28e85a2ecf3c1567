"""`python -m tools.benchmark`: the speed figures in docs/validation.md."""

"""The analysis that files and live capture share: frames, observations, results."""

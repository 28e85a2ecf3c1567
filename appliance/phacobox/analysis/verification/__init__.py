"""Flag verification with SAM 2 and the VLM."""

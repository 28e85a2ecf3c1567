"""Selects frames to label, refines their masks, and imports and exports labels."""

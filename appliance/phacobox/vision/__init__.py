"""Inference on single images: masks, landmarks, complication signs and VLM answers."""

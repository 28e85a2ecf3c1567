"""Decoding, encoding and concatenation of video files."""

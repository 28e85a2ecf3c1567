"""Encrypted backup and restore."""

"""Boots the system image in QEMU, and runs install, update and recovery scenarios."""

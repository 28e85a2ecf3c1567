"""Accounts, audit log and unit-wide resources."""

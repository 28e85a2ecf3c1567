"""The ids of cases, runs, labels and units."""

import secrets

ID_PATTERN = r"[0-9a-f]{12}"


def generate_id() -> str:
    """Random, so that it reveals no date and is unique across units."""
    return secrets.token_hex(6)

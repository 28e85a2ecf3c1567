"""People's names. A case belongs to the account whose name is its surgeon's."""

import unicodedata

from phacobox.errors import InputError

MAX_NAME_LENGTH, MAX_REFERENCE_LENGTH = 80, 60


def clean_name(name: str) -> str:
    name = unicodedata.normalize("NFC", " ".join(name.split()))
    # Zero-width joiners are part of ordinary spelling in Persian and in Indic scripts.
    visible_text = name.replace("\u200c", "").replace("\u200d", "")
    if len(name) > MAX_NAME_LENGTH or not visible_text.isprintable():
        raise InputError(f"a name is plain text of up to {MAX_NAME_LENGTH} characters")
    return name


def clean_reference(reference: str) -> str:
    """Normalise the hospital's identifier of a patient."""
    reference = " ".join(reference.split())
    if len(reference) > MAX_REFERENCE_LENGTH or not reference.isprintable():
        limit = f"{MAX_REFERENCE_LENGTH} characters"
        raise InputError(f"a patient reference is plain text of up to {limit}")
    return reference


def make_person_key(name: str) -> str:
    """Return a key that ignores spacing, case and Unicode composition."""
    return unicodedata.normalize("NFKC", " ".join(name.split())).casefold()

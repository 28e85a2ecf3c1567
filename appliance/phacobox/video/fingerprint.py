"""Identifies a recording independently of its file names."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from phacobox.video.probe import open_container

SAMPLE_BYTES = 1 << 20


def compute_fingerprint(parts: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        size = part.stat().st_size
        digest.update(f"{size}:".encode())
        with part.open("rb") as handle:
            for start in (0, size // 2, max(size - SAMPLE_BYTES, 0)):
                handle.seek(start)
                digest.update(handle.read(SAMPLE_BYTES))
    return digest.hexdigest()[:32]


def read_creation_time(file: Path) -> datetime | None:
    with open_container(file) as container, suppress(KeyError, ValueError):
        created = datetime.fromisoformat(container.metadata["creation_time"][:19])
        if created.year >= 1990:  # a recorder with an unset clock writes 1904 or 1970
            return created.replace(tzinfo=timezone.utc)
    return None

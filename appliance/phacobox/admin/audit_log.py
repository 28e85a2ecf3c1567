"""The append-only audit log: one JSON line per event. It names cases by id, never patients."""

import ctypes
import errno
import json
import logging
import mmap
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timezone
from typing import NamedTuple

from phacobox.errors import InputError
from phacobox.storage.store import Store
from phacobox.util.formats import FORMAT_VERSION
from phacobox.util.ids import ID_PATTERN

AUDIT_FILE = "audit.jsonl"
CONSOLE_ACTOR, RETENTION_ACTOR = "The command line", "The retention rule"
DETECTION_ACTOR = "Case detection"
RESERVED_BYTES, MAX_EVENT_BYTES = 4 << 20, 4096
SEARCH_BLOCK_BYTES = 1 << 16
FALLOC_FL_KEEP_SIZE = 1

log = logging.getLogger(__name__)
_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


class AuditLogError(InputError):
    pass


class AuditEvent(NamedTuple):
    at: str  # ISO 8601 in UTC
    by: str
    action: str
    case_id: str = ""
    detail: str = ""
    address: str = ""


class AuditLog:
    def __init__(self, store: Store) -> None:
        self.file = store.site_directory / AUDIT_FILE

    def record_event(
        self,
        by: str,
        action: str,
        case_id: str = "",
        detail: str = "",
        address: str = "",
        *,
        required: bool = True,
    ) -> None:
        """Raise AuditLogError on failure if `required`. Deletion frees space, so it is not."""
        at = datetime.now(timezone.utc).isoformat(timespec="seconds")
        record = AuditEvent(at, by, action, case_id, detail, address)._asdict()
        line = json.dumps(record | {"format": FORMAT_VERSION}, ensure_ascii=False)
        try:
            # The newline comes first, so that a line torn by a power cut corrupts no other.
            self._append(b"\n" + line.encode(errors="replace"))
        except AuditLogError as error:
            log.error("%s: %s %s %s", error, by, action, case_id)
            if required:
                raise

    def require_writable(self) -> None:
        """Call before an action that is logged afterwards. It appends only JSON whitespace."""
        self._append(b" " if self.file.is_file() and self.file.stat().st_size else b"", probe=True)

    def find_events(
        self, count: int, text: str = "", before: int | None = None, case_ids: Iterable[str] = ()
    ) -> tuple[list[AuditEvent], int]:
        """Return events, newest first, and the `before` of the next page or zero.

        An event matches if a value contains `text`, or if it concerns one of `case_ids` or a case
        that was split or merged into one.
        """
        key, ids = text.casefold(), set(case_ids)
        escaped_key = json.dumps(key, ensure_ascii=False)[1:-1]

        def may_match(content: bytes) -> bool:
            folded = content.decode(errors="replace").casefold()
            return escaped_key in folded or any(id in folded for id in ids)

        events: list[AuditEvent] = []
        for end, event in self._read_backwards(None if ids else before, may_match):
            is_related = event.case_id in ids
            if ids and event.action in ("split", "merged"):
                detail_ids = re.findall(ID_PATTERN, event.detail)
                if is_related := is_related or not ids.isdisjoint(detail_ids):
                    ids.update([event.case_id] if event.action == "split" else detail_ids)
            is_match = is_related or key in "\0".join(event).casefold()
            if is_match and (before is None or end <= before):
                if len(events) == count:
                    return events, end
                events.append(event)
        return events, 0

    def _read_backwards(
        self, before: int | None, may_match: Callable[[bytes], bool]
    ) -> Iterator[tuple[int, AuditEvent]]:
        """Yield events with their end offsets. `may_match` skips blocks and lines unparsed."""
        if not self.file.exists() or not self.file.stat().st_size:
            return
        with self.file.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as text:
            end = min(before or len(text), len(text))
            while end > 0:
                start = max(text.rfind(b"\n", 0, max(end - SEARCH_BLOCK_BYTES, 0)), 0)
                block = text[start:end]
                for line in reversed(block.split(b"\n") if may_match(block) else ()):
                    with suppress(ValueError, KeyError, TypeError):
                        if may_match(line):
                            record = json.loads(line)
                            yield end, AuditEvent(*(str(record[x]) for x in AuditEvent._fields))
                    end -= len(line) + 1
                end = start

    def _append(self, content: bytes, *, probe: bool = False) -> None:
        try:
            with self.file.open("ab") as file:
                # Blocks allocated beyond the end keep the log writable when the disk is full.
                with suppress(OSError):
                    _allocate(file.fileno(), file.tell(), RESERVED_BYTES)
                if probe:
                    _allocate(file.fileno(), file.tell(), MAX_EVENT_BYTES)
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            cause = f"the audit log cannot be written ({error.strerror})"
            raise AuditLogError(f"{self.file}: {cause}, so only deletion is possible") from error


def _allocate(descriptor: int, offset: int, byte_count: int) -> None:
    """os.posix_fallocate would change the file's size."""
    if _fallocate(descriptor, FALLOC_FL_KEEP_SIZE, offset, byte_count):
        code = ctypes.get_errno()
        if code != errno.EOPNOTSUPP:
            raise OSError(code, os.strerror(code))

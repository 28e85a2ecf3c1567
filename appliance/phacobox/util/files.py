"""Durable writes, file locks and checksums."""

import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

TEMPORARY_FILE_GLOB = f".{'[0-9a-f]' * 8}.*"


@contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Yield a temporary path that is synced and renamed to `file` if the block succeeds.

    A crash leaves the old content or the new. An OSError of the write names `file`.
    """
    temporary_path = file.with_name(f".{secrets.token_hex(4)}.{file.name}")
    try:
        yield temporary_path
        fsync_path(temporary_path)
        temporary_path.replace(file)
        fsync_path(file.parent)
    except OSError as error:
        is_unnamed = not error.filename and type(error).__module__ == "builtins"  # not SSLError
        if error.errno and (is_unnamed or str(error.filename).endswith(temporary_path.name)):
            raise OSError(error.errno, error.strerror, str(file)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def write_file(file: Path, content: str | bytes, mode: int = 0o666) -> None:
    """Replace `file` atomically. Text is encoded as UTF-8, and the umask applies to `mode`."""
    with atomic_write(file) as temporary_path:
        temporary_path.touch(mode)
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def remove_temporary_files(directory: Path) -> None:
    """Remove what killed `atomic_write` calls left. No other process may be writing there."""
    for file in directory.glob(TEMPORARY_FILE_GLOB):
        file.unlink(missing_ok=True)


def fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def compute_sha256(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def lock_file(
    file: Path, *, shared: bool = False, wait: bool = True
) -> AbstractContextManager[int]:
    """Create `file` if absent and flock it. Not re-entrant.

    With `wait=False`, raise BlockingIOError if the lock is held.
    """
    return _hold_flock(file, os.O_CREAT, shared, wait)


def lock_directory(
    directory: Path, *, shared: bool = False, wait: bool = True
) -> AbstractContextManager[int]:
    """Like `lock_file`, but needs neither free disk space nor write permission."""
    return _hold_flock(directory, os.O_DIRECTORY, shared, wait)


@contextmanager
def _hold_flock(path: Path, open_flags: int, shared: bool, wait: bool) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY | open_flags, 0o644)
    try:
        operation = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        fcntl.flock(descriptor, operation if wait else operation | fcntl.LOCK_NB)
        yield descriptor
    finally:
        os.close(descriptor)

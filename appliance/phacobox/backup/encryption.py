"""age encryption of files, with every write verified."""

import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pyrage

from phacobox.errors import InputError
from phacobox.util.files import atomic_write, write_file

MAX_UNLOCK_ATTEMPTS = 50


class _CheckedWriter:
    """pyrage drops the error of its last write, and reports others as failures of the cipher."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.error: OSError | None = None

    def write(self, content: bytes) -> int:
        try:
            return self._stream.write(content)
        except OSError as error:
            self.error = error
            raise

    def flush(self) -> None:
        pass


class BackupKey:
    def __init__(self, file: Path, passphrase: str) -> None:
        secret = _unlock_key(file, passphrase)
        self._identity = pyrage.x25519.Identity.from_str(secret.decode().strip())

    def encrypt_bytes(self, content: bytes) -> bytes:
        return bytes(pyrage.encrypt(content, [self._identity.to_public()]))

    def decrypt_bytes(self, content: bytes) -> bytes:
        """Return b"" if `content` is damaged."""
        with suppress(pyrage.DecryptError, OSError):
            return bytes(pyrage.decrypt(content, [self._identity]))
        return b""

    def encrypt_file(self, source: Path, target: Path) -> None:
        """`target` appears only after it has been read back from the disk and decrypted."""
        with source.open("rb") as reader, atomic_write(target) as temporary_path:
            with temporary_path.open("wb") as stream:
                writer = _CheckedWriter(stream)
                try:
                    pyrage.encrypt_io(reader, writer, [self._identity.to_public()])
                except (pyrage.EncryptError, OSError) as error:
                    raise writer.error or InputError(f"{source}: read failed: {error}") from error
                if writer.error:
                    raise writer.error
                stream.flush()
                os.fsync(stream.fileno())
                os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            if not self.is_intact(temporary_path):
                raise InputError(f"{target}: it does not read back as written; check the disk")

    def decrypt_file(self, source: Path, target: Path) -> bool:
        """Return False, and leave no `target`, if `source` is damaged or missing."""
        with atomic_write(target) as temporary_path, temporary_path.open("wb") as stream:
            is_intact = self._decrypt_stream(source, stream)
        if not is_intact:
            target.unlink()
        return is_intact

    def is_intact(self, file: Path) -> bool:
        """age authenticates every chunk and the end of the file."""
        with Path(os.devnull).open("wb") as stream:
            return self._decrypt_stream(file, stream)

    def _decrypt_stream(self, source: Path, stream: BinaryIO) -> bool:
        writer, is_intact = _CheckedWriter(stream), False
        with suppress(FileNotFoundError), source.open("rb") as reader:  # noqa: SIM117
            with suppress(pyrage.DecryptError, OSError):
                pyrage.decrypt_io(reader, writer, [self._identity])
                is_intact = True
        if writer.error:
            raise writer.error
        return is_intact


def create_key(file: Path, passphrase: str) -> None:
    secret = f"{pyrage.x25519.Identity.generate()}\n".encode()
    write_file(file, pyrage.passphrase.encrypt(secret, passphrase), mode=0o600)


def _unlock_key(file: Path, passphrase: str) -> bytes:
    """Retries, because age rejects the work factor if its brief benchmark was preempted."""
    for _ in range(MAX_UNLOCK_ATTEMPTS):
        try:
            return bytes(pyrage.passphrase.decrypt(file.read_bytes(), passphrase))
        except pyrage.DecryptError as error:
            if "Excessive work" not in str(error):
                cause = "the passphrase is wrong, or the file is damaged"
                raise InputError(f"{file}: {cause}") from error
    raise InputError(f"{file}: this computer is too busy or too slow to unlock it; try again")

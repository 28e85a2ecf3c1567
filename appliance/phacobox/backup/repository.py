"""A backup directory: entries of files, each encrypted so that the `age` tool can open it.

key.age is an age identity under the passphrase. Each entry's contents.age lists its files.
"""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from pydantic import ValidationError

from phacobox.backup.encryption import BackupKey, create_key
from phacobox.errors import InputError
from phacobox.storage.case_directory import DAMAGED_FILES_DIRECTORY, VIDEO_CACHE_DIRECTORY
from phacobox.storage.json_document import JsonDocument
from phacobox.util.files import fsync_path, write_file
from phacobox.util.formats import check_format_version

KEY_FILE, MANIFEST_FILE = "key.age", "contents.age"
UNIT_ENTRY = "unit"  # the configuration and the site directory
CASE_ENTRIES, DELETED_ENTRIES = "cases", "deleted"
MIN_PASSPHRASE_LENGTH = 12

SourceFiles = Mapping[str, Path]  # by path within the entry


class BackupManifest(JsonDocument):
    unit: str = ""  # the id of the unit that wrote it
    elapsed_s: float = 0.0  # on that unit's retention clock
    files: dict[str, str] = {}  # the encrypted file's name, by path
    mtimes_ns: dict[str, int] = {}  # by path; restored, so that the encrypted names stay the same
    verified_stamps: dict[str, str] = {}  # by encrypted name; a changed file is verified again

    @property
    def revision(self) -> str:
        return hashlib.sha256(f"{self.unit} {self.files}".encode()).hexdigest()


class BackupRepository:
    def __init__(self, directory: Path, passphrase: str, *, create: bool = False) -> None:
        self.directory = directory
        if create and not (directory / KEY_FILE).exists():
            _initialise_directory(directory, passphrase)
        require_backup(directory)
        self._key = BackupKey(directory / KEY_FILE, passphrase)

    def read_manifest(self, entry: str) -> BackupManifest | None:
        """Return None if it is missing or damaged."""
        with suppress(FileNotFoundError, ValidationError):
            content = self._key.decrypt_bytes((self.directory / entry / MANIFEST_FILE).read_bytes())
            manifest = BackupManifest.model_validate_json(content)
            check_format_version(manifest.format, self.directory)
            return manifest
        return None

    def is_up_to_date(self, entry: str, sources: SourceFiles, keep: Sequence[str]) -> bool:
        if not (stored := self.read_manifest(entry)):
            return False
        is_unchanged = stored.files == _name_files(sources, stored, keep)
        return is_unchanged and stored.verified_stamps == self._read_stamps(entry)

    def write_entry(
        self, entry: str, sources: SourceFiles, keep: Sequence[str], header: BackupManifest
    ) -> list[str]:
        """Copy what is new or damaged. The previous entry remains valid until the end.

        Paths that start with one of `keep` stay although `sources` lacks them. Return those of
        them that are damaged.
        """
        directory = self.directory / entry
        for path in (directory.parent, directory):
            path.mkdir(0o700, exist_ok=True)
        stamps, stored = self._read_stamps(entry), self.read_manifest(entry) or BackupManifest()
        if not stored.unit and (directory / MANIFEST_FILE).exists():  # Any may be the only copy.
            names = stamps.keys() - _name_files(sources, stored, ()).values()
            stored.files = {f"{DAMAGED_FILES_DIRECTORY}/{name[:-4]}": name for name in names}
        files, damaged_paths = _name_files(sources, stored, keep), []
        for relative_path, name in files.items():
            is_verified = name in stamps and stamps[name] == stored.verified_stamps.get(name)
            if is_verified or self._key.is_intact(directory / name):
                continue
            if relative_path in sources:
                self._key.encrypt_file(sources[relative_path], directory / name)
            else:
                damaged_paths.append(relative_path)
        manifest, stamps = header.model_copy(), self._read_stamps(entry)
        manifest.files = {path: name for path, name in files.items() if name in stamps}
        manifest.verified_stamps = {name: stamps[name] for name in manifest.files.values()}
        manifest.mtimes_ns = {path: file.stat().st_mtime_ns for path, file in sources.items()}
        content = self._key.encrypt_bytes(manifest.model_dump_json().encode())
        write_file(directory / MANIFEST_FILE, content)
        fsync_path(directory.parent)
        for name in stamps.keys() - manifest.verified_stamps.keys():
            (directory / name).unlink()
        return damaged_paths

    def extract_entry(self, entry: str, target: Path) -> tuple[BackupManifest, list[str]]:
        """Extract the intact files. Return the manifest and the paths of the damaged ones."""
        directory, damaged_paths = self.directory / entry, []
        if not (manifest := self.read_manifest(entry)):
            raise InputError(f"{directory / MANIFEST_FILE}: damaged or missing")
        target.mkdir()
        for path, name in manifest.files.items():
            if {"/", "//", ".."} & {*PurePosixPath(path).parts, *PurePosixPath(name).parts}:
                raise InputError(f"{directory}: it names a file outside itself")
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            if not self._key.decrypt_file(directory / name, target / path):
                damaged_paths.append(path)
            elif mtime_ns := manifest.mtimes_ns.get(path):
                os.utime(target / path, ns=(mtime_ns, mtime_ns))
        return manifest, damaged_paths

    def _read_stamps(self, entry: str) -> dict[str, str]:
        stats = {file.name: file.stat() for file in (self.directory / entry).iterdir()}
        stats.pop(MANIFEST_FILE, None)
        return {name: f"{stat.st_size} {stat.st_mtime_ns}" for name, stat in stats.items()}


def require_backup(directory: Path) -> None:
    if not (directory / KEY_FILE).is_file():
        raise InputError(f"{directory}: not a Phacobox backup: it has no {KEY_FILE}")


def list_source_files(directory: Path, prefix: str = "") -> dict[str, Path]:
    """List files recursively, except temporary files and the video cache."""
    files: dict[str, Path] = {}
    for path in sorted(directory.glob("[!.]*")):
        if not path.is_dir():
            files[prefix + path.name] = path
        elif prefix + path.name != VIDEO_CACHE_DIRECTORY:
            files |= list_source_files(path, f"{prefix}{path.name}/")
    return files


def _name_files(
    sources: SourceFiles, stored: BackupManifest, keep: Sequence[str]
) -> dict[str, str]:
    """Map each path to an encrypted name, which changes whenever the source file does."""
    names = {path: name for path, name in stored.files.items() if path.startswith(tuple(keep))}
    for path, file in sources.items():
        stat = file.stat()
        version = f"{path} {stat.st_size} {stat.st_mtime_ns}".encode()
        names[path] = f"{hashlib.sha256(version).hexdigest()[:24]}.age"
    return names


def _initialise_directory(directory: Path, passphrase: str) -> None:
    if len(passphrase) < MIN_PASSPHRASE_LENGTH:
        raise InputError(f"the passphrase needs at least {MIN_PASSPHRASE_LENGTH} characters")
    if not directory.parent.is_dir():
        raise InputError(f"{directory.parent}: no such directory; is the disk mounted?")
    directory.mkdir(0o700, exist_ok=True)
    if any(not path.name.startswith((".", "lost+found")) for path in directory.iterdir()):
        raise InputError(f"{directory}: it holds other files; give a new or an empty directory")
    create_key(directory / KEY_FILE, passphrase)
    fsync_path(directory.parent)

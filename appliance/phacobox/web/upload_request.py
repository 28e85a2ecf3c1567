"""Spools uploads to the data disk, because the temporary directory may be small or unencrypted."""

from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

from flask import Request, abort

from phacobox.cases.importer import MAX_PARTS
from phacobox.errors import InputError
from phacobox.storage.disk_space import get_spare_bytes
from phacobox.web.context import context

SMALL_UPLOAD_BYTES = 2 * 10**6  # Rubrics and certificates are exempt from the disk reserve.


class UploadRequest(Request):
    """Each uploaded file is `upload.stream.name`, in a per-request staging directory."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._exit_stack = ExitStack()
        self._staging_directory: Path | None = None
        self._file_count = 0

    def _get_file_stream(self, *arguments: Any, **options: Any) -> IO[bytes]:
        if not self._staging_directory:
            self._reserve_disk_space()
            staging = context.store.create_staging_directory()
            self._staging_directory = self._exit_stack.enter_context(staging)
        self._file_count += 1
        if self._file_count > MAX_PARTS:  # Each file holds a descriptor.
            raise InputError(f"an upload has at most {MAX_PARTS} files")
        path = self._staging_directory / f"{self._file_count}.upload"
        return self._exit_stack.enter_context(path.open("w+b"))

    def _reserve_disk_space(self) -> None:
        """Run before the body is read, so that an upload never uses the recorder's reserve."""
        if self.content_length is None:
            abort(411, "An upload requires a Content-Length header.")
        if self.content_length <= SMALL_UPLOAD_BYTES:
            return
        reservations = context.reserved_upload_bytes
        reservations[id(self)] = 2 * self.content_length  # The import remuxes into a copy.
        self._exit_stack.callback(reservations.pop, id(self), None)
        if sum(reservations.copy().values()) > get_spare_bytes(context.store):
            raise InputError("insufficient disk space for this upload beyond the recording reserve")

    def close(self) -> None:
        with self._exit_stack:
            super().close()

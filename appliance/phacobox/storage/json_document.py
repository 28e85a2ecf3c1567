"""Versioned JSON files that are replaced atomically. Field names are part of the stored format."""

from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from phacobox.errors import InputError
from phacobox.util.files import write_file
from phacobox.util.formats import FORMAT_VERSION, check_format_version

DocumentT = TypeVar("DocumentT", bound="JsonDocument")


class StoredRecord(BaseModel):
    """Keeps unknown fields, so that a rollback loses nothing that a later release stored."""

    model_config = ConfigDict(extra="allow", validate_assignment=True, allow_inf_nan=False)


class JsonDocument(StoredRecord):
    format: int = FORMAT_VERSION

    @classmethod
    def load(cls: type[DocumentT], file: Path) -> DocumentT:
        try:
            document = cls.model_validate_json(file.read_bytes())
        except ValidationError as error:
            raise InputError(f"{file}: damaged, or from a newer Phacobox") from error
        check_format_version(document.format, file)
        return document

    @classmethod
    def load_or_default(cls: type[DocumentT], file: Path) -> DocumentT:
        return cls.load(file) if file.exists() else cls()

    def save(self, file: Path) -> None:
        text = self.model_dump_json(indent=1)
        type(self).model_validate_json(text)  # Mutating a list bypasses validation.
        write_file(file, text + "\n")

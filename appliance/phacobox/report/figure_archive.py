"""The precomputed figures of a report, so that a page needs no observations."""

import hashlib
import json
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from phacobox.errors import InputError
from phacobox.util.files import atomic_write
from phacobox.util.formats import FORMAT_VERSION, check_format_version

INDEX_FILE = "figures.json"


@dataclass
class FigureArchive:
    data: dict[str, Any] = field(default_factory=dict)  # JSON, by section
    images: dict[str, bytes] = field(default_factory=dict)  # JPEGs, by name

    def add_image(self, jpeg: bytes) -> str:
        """Return the name that a template passes to `picture_url`."""
        name = f"{hashlib.sha256(jpeg).hexdigest()[:16]}.jpg"
        self.images[name] = jpeg
        return name

    def save(self, file: Path) -> None:
        with atomic_write(file) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            archive.writestr(INDEX_FILE, json.dumps({"format": FORMAT_VERSION, "data": self.data}))
            for name, jpeg in self.images.items():
                archive.writestr(name, jpeg)

    @classmethod
    def load(cls, file: Path) -> "FigureArchive":
        try:
            with zipfile.ZipFile(file) as archive:
                index = json.loads(archive.read(INDEX_FILE))
                check_format_version(index["format"], file)
                names = [name for name in archive.namelist() if name != INDEX_FILE]
                return cls(index["data"], {name: archive.read(name) for name in names})
        except (zipfile.BadZipFile, ValueError, KeyError) as error:
            raise InputError(f"{file}: not a file of figures, or damaged") from error

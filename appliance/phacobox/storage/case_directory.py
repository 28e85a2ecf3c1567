"""Reads one case directory. Its files are replaced atomically, so readers need no lock."""

import os
from dataclasses import dataclass
from pathlib import Path

from phacobox.errors import InputError
from phacobox.storage.annotations import ANNOTATIONS_FILE, CaseAnnotations
from phacobox.storage.case import CASE_FILE, VIDEO_FILE, Case
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, RESULT_FILE, CaseResult, read_result

VIDEO_CACHE_DIRECTORY = "copies"
REVIEWED_IMAGES_DIRECTORY = "reviewed"
DAMAGED_FILES_DIRECTORY = "damaged"


@dataclass(frozen=True)
class CaseDirectory:
    path: Path

    @property
    def id(self) -> str:
        return self.path.name

    def load_case(self) -> Case:
        case = Case.load(self.path / CASE_FILE)
        if case.id != self.id:
            raise InputError(f"{self.path}: it holds case {case.id}, and must have that name")
        return case

    def load_annotations(self) -> CaseAnnotations:
        return CaseAnnotations.load_or_default(self.path / ANNOTATIONS_FILE)

    def load_result(self) -> CaseResult | None:
        file = self.path / RESULT_FILE
        return read_result(file) if file.exists() else None

    def load_observations(self) -> Observations | None:
        file = self.path / OBSERVATIONS_FILE
        return Observations.load(file) if file.exists() else None

    def find_video(self) -> Path | None:
        """Return the H.264 MP4: None until it is assembled, and after retention removes it."""
        file = self.path / VIDEO_FILE
        return file if file.exists() else None

    def is_readable(self) -> bool:
        try:
            self.load_case(), self.load_annotations()
        except (InputError, FileNotFoundError):
            return False
        return True

    def has_lost_video(self) -> bool:
        case = self.load_case()
        is_pending = case.is_running or "video" in case.todo
        return not (self.find_video() or case.video_removed or is_pending)


def is_deletable(case: Case, annotations: CaseAnnotations) -> bool:
    """Whether retention may delete the video. A failed job other than "video" does not block it."""
    has_video = case.kind == "footage" or not case.video_removed
    has_work = any(job == "video" or not case.has_failed(job) for job in case.todo)
    return has_video and not (case.is_running or has_work or annotations.is_retention_exempt)


def compute_change_stamp(directory: str) -> str:
    """Return text that changes whenever an indexed file does. It avoids pathlib, for speed."""
    stamps = []
    for name in (CASE_FILE, ANNOTATIONS_FILE, RESULT_FILE):
        try:
            stat = os.stat(f"{directory}/{name}")  # noqa: PTH116
            stamps.append(f"{stat.st_ino}:{stat.st_mtime_ns}")
        except OSError:
            stamps.append("")
    return " ".join(stamps)

"""The output of SAM 2 and the VLM for a case's flags, stored beside its observations.

Entries are matched to flags by time, so they still apply after the steps are corrected.
"""

import base64
import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from phacobox.errors import InputError
from phacobox.surgery.observations import RISK_DTYPE
from phacobox.util.files import atomic_write
from phacobox.util.formats import FORMAT_VERSION, check_format_version

VERIFICATION_FILE = "second-look.npz"
# Stored in a second array, because release 0.1.0 rejects a header with unknown fields.
ADDED_FIELDS = ("sam_identity", "sam_kinds", "vlm_kinds", "vlm_missed", "whole_case")


@dataclass(frozen=True)
class VlmAnswer:
    verdict: Literal["yes", "no", "unsure"]
    confidence: Literal["low", "medium", "high"]
    reason: str  # the model's own words: untrusted text


@dataclass
class FlagVerification:
    kind: str
    frame_s: float  # the representative frame
    picture: bytes = b""  # that frame, cropped to the eye, as a JPEG
    sam_score: float | None = None  # in thresholds, like `Flag.score`
    answer: VlmAnswer | None = None


@dataclass
class VerificationResult:
    sam: str = ""  # the models' names; empty for a stage that did not run
    vlm: str = ""
    finished: bool = False
    notices: list[str] = field(default_factory=list)  # why a stage did not run; no file names
    looks: list[FlagVerification] = field(default_factory=list)
    # Only if SAM 2 tracked the whole case: these replace the risks of the main pass.
    risks: np.ndarray = field(default_factory=lambda: np.zeros(0, RISK_DTYPE))

    # The remaining fields are ADDED_FIELDS.
    sam_identity: str = ""
    sam_kinds: list[str] = field(default_factory=list)  # the kinds that each model is qualified for
    vlm_kinds: list[str] = field(default_factory=list)
    vlm_missed: bool = False  # the VLM was off or unavailable for some flag
    whole_case: bool = False  # the setting at the time

    def find_flag(self, kind: str, start_s: float, end_s: float) -> FlagVerification | None:
        within = (x for x in self.looks if x.kind == kind and start_s <= x.frame_s <= end_s)
        return next(within, None)

    def save(self, file: Path) -> None:
        header = {"format": FORMAT_VERSION, **asdict(self)}
        del header["risks"]
        added = json.dumps({name: header.pop(name) for name in ADDED_FIELDS})
        text = json.dumps(header, default=lambda jpeg: base64.b64encode(jpeg).decode())
        with atomic_write(file) as temporary_path, temporary_path.open("wb") as stream:
            np.savez(stream, header=text.encode(), added=added.encode(), risks=self.risks)

    @classmethod
    def load(cls, file: Path) -> "VerificationResult | None":
        """Return None if `file` does not exist."""
        if not file.exists():
            return None
        try:
            with np.load(file) as stored:
                header = json.loads(stored["header"].item())
                check_format_version(header.pop("format"), file)
                header.pop("vlm_passed", None)  # Release 0.1.0 granted it on synthetic images.
                added = json.loads(stored["added"].item()) if "added" in stored else {}
                header |= {name: added[name] for name in ADDED_FIELDS if name in added}
                looks = [_parse_flag_verification(**look) for look in header.pop("looks")]
                return cls(**header, looks=looks, risks=stored["risks"])
        except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError) as error:
            raise InputError(f"{file}: not a flag verification file, or damaged") from error


def _parse_flag_verification(
    kind: str, frame_s: float, picture: str, sam_score: float | None, answer: dict[str, Any] | None
) -> FlagVerification:
    vlm_answer = VlmAnswer(**answer) if answer else None
    return FlagVerification(kind, frame_s, base64.b64decode(picture), sam_score, vlm_answer)

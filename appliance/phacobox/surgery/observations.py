"""The output of the pass over the video. All findings are computed from it alone."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from phacobox.constants import ANATOMY, CLASSES
from phacobox.errors import InputError
from phacobox.surgery.complications.kinds import KINDS
from phacobox.util.files import atomic_write
from phacobox.util.formats import FORMAT_VERSION, check_format_version

TABLES = ("frames", "outlines", "risks")
MAX_STILLS = 128
OUTLINE_POINTS = 32
RISK_INTERVAL_S, MAX_SIGNS = 0.2, 2

# One row per analysed frame. Positions are displayed pixels; NaN is "not seen".
BASE_FRAME_DTYPE = np.dtype([
    ("time_s", "f8"),
    ("size", "u2", 2),  # width, height
    ("picture", "u2", 4),  # left, top, width, height inside any black bars
    ("score", "f2", len(CLASSES)),  # below SEEN it is uncertain, or an instrument's secondary class
    ("point", "f4", (len(CLASSES), 2)),  # centre or tip, wherever the score is above zero
    ("angle_deg", "f2", len(CLASSES)),
    ("axes", "f4", (len(ANATOMY), 2)),  # long and short diameter
    ("cut_off", "?", len(ANATOMY)),  # by the edge of the content region
    ("focus", "f4"),  # fine over coarse detail within the limbus; higher is sharper
])  # fmt: skip
# Later columns are stored as separate arrays, so that 0.1.0 reads `frames` after a rollback.
EXTRA_COLUMNS = {
    "lens_state": ("f2", 3),  # a probability for each of LENS_STATES, or NaN
    "is_repeat": ("?", ()),  # the image is the same as the previous frame's
}
FRAME_DTYPE = np.dtype(BASE_FRAME_DTYPE.descr + [(name, *t) for name, t in EXTRA_COLUMNS.items()])
# For drawing: the contours of each mask, about ten times a second. The last point repeats to fill.
OUTLINE_DTYPE = np.dtype([("time_s", "f8"), ("label", "u1"), ("points", "i2", (OUTLINE_POINTS, 2))])
# The input of the risk scores, five times a second. NaN is "not measured".
RISK_DTYPE = np.dtype([
    ("time_s", "f8"),
    ("size", "f2", (len(KINDS), MAX_SIGNS)),  # of each kind's largest signs
    ("place", "f2", (len(KINDS), MAX_SIGNS, 4)),  # on the eye, to match a sign in the next frame
])  # fmt: skip


@dataclass
class ObservationSource:
    duration_s: float = 0.0
    model: str = ""
    backend: str = ""
    simulated: bool = False
    part_starts_s: list[float] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)  # sentences for the report; no file names


@dataclass
class Observations:
    source: ObservationSource
    frames: np.ndarray
    outlines: np.ndarray = field(default_factory=lambda: np.zeros(0, OUTLINE_DTYPE))
    stills: dict[float, bytes] = field(default_factory=dict)  # JPEGs of `picture`, by time
    risks: np.ndarray = field(default_factory=lambda: np.zeros(0, RISK_DTYPE))
    # Of each operation after the first, if the recording has several. Slicing clears it.
    later_case_starts_s: list[float] = field(default_factory=list)

    def save(self, file: Path) -> None:
        with atomic_write(file) as temporary_path, temporary_path.open("wb") as stream:
            np.savez(
                stream,
                header=json.dumps({"format": FORMAT_VERSION, **asdict(self.source)}),
                frames=self.frames[list(BASE_FRAME_DTYPE.names or ())].astype(BASE_FRAME_DTYPE),
                outlines=self.outlines,
                risks=self.risks,
                later_case_starts_s=self.later_case_starts_s,
                still_times_s=list(self.stills),
                still_ends=np.cumsum([len(jpeg) for jpeg in self.stills.values()], dtype=int),
                still_bytes=np.frombuffer(b"".join(self.stills.values()), np.uint8),
                lens_state=self.frames["lens_state"],
                is_repeat=self.frames["is_repeat"],
            )

    @classmethod
    def load(cls, file: Path) -> "Observations":
        try:
            with np.load(file) as stored:
                header = json.loads(str(stored["header"]))
                check_format_version(header.pop("format"), file)
                jpegs = np.split(stored["still_bytes"], stored["still_ends"])
                times_s = stored["still_times_s"].tolist()
                stills = {t: jpeg.tobytes() for t, jpeg in zip(times_s, jpegs, strict=False)}
                base_frames, outlines, risks = (stored[name] for name in TABLES)
                frames = create_empty_frames(len(base_frames))
                frames[list(BASE_FRAME_DTYPE.names or ())] = base_frames
                for name in EXTRA_COLUMNS.keys() & stored.keys():
                    frames[name] = stored[name]
                starts_s = list(map(float, stored.get("later_case_starts_s", ())))
                return cls(ObservationSource(**header), frames, outlines, stills, risks, starts_s)
        except (zipfile.BadZipFile, ValueError, KeyError, TypeError, EOFError) as error:
            raise InputError(f"{file}: not a file of observations, or damaged") from error


def get_risk_slot(time_s: float) -> int:
    """Return the index of the risk interval; only its first frame is scored."""
    return int((time_s + 1e-3) / RISK_INTERVAL_S)


def create_empty_frames(count: int) -> np.ndarray:
    """Return rows with no detections."""
    frames = np.zeros(count, FRAME_DTYPE)
    for column in ("point", "angle_deg", "axes", "focus", "lens_state"):
        frames[column] = np.nan
    return frames


def slice_observations(
    observations: Observations, start_s: float, end_s: float, shift_s: float = 0.0
) -> Observations:
    """Return the rows in [`start_s`, `end_s`), with `shift_s` added to their times."""
    stills = observations.stills.items()
    shifted_stills = {
        time_s + shift_s: jpeg for time_s, jpeg in stills if start_s <= time_s < end_s
    }
    part = Observations(observations.source, create_empty_frames(0), stills=shifted_stills)
    for name in TABLES:
        rows = getattr(observations, name)
        rows = rows[(start_s <= rows["time_s"]) & (rows["time_s"] < end_s)]
        rows["time_s"] += shift_s
        setattr(part, name, rows)
    return part


def merge_observations(parts: Sequence[Observations], source: ObservationSource) -> Observations:
    """Merge `parts`, which may overlap, in order of time."""
    stills = sorted(still for part in parts for still in part.stills.items())
    stride = len(stills) // MAX_STILLS + 1
    merged = Observations(source, create_empty_frames(0), stills=dict(stills[::stride]))
    for name in TABLES:
        rows = np.concatenate([getattr(part, name) for part in (merged, *parts)])
        setattr(merged, name, rows[np.argsort(rows["time_s"], kind="stable")])
    return merged

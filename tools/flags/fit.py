"""Fits the risk thresholds on routine training frames: python -m tools.flags.fit DATA_DIR

Each kind's threshold lies a margin above nearly all routine frames of its search interval.
No synthetic sign and no scoring frame takes part. Run it again when the model changes.
"""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.surgery.complications.kinds import CORTICAL_WASH, KINDS, PROLAPSE, RUPTURE, VITREOUS
from phacobox.surgery.complications.scores import THRESHOLDS_FILE
from phacobox.video.images import read_image
from phacobox.vision.segmenter import Segmenter
from tools.flags.frames import (
    IRREGULAR_PUPILS,
    VIDEO_FPS,
    ReferenceFrame,
    load_reference_frames,
    make_frame,
)

QUANTILE, MARGIN = 0.99, 1.15
# Most routine frames have no candidate for a prolapse at all, so its quantile can be near zero.
MIN_THRESHOLDS = {PROLAPSE: 1.2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data_directory = parser.parse_args().data
    segmenter, wash_starts_s = Segmenter(callers=1), read_wash_start_times(data_directory)
    sizes = defaultdict(list)
    for frame in load_reference_frames(data_directory / "frames" / "train"):
        row = FrameAnalyser(segmenter).analyse_frame(make_frame(read_image(frame.file))).risks[0]
        for kind, size in zip(KINDS, row["size"][:, 0].tolist(), strict=True):
            if np.isfinite(size) and is_searched(kind, frame, wash_starts_s):
                sizes[kind].append(size)
    thresholds = {
        kind: round(
            max(MARGIN * float(np.quantile(sizes[kind], QUANTILE)), MIN_THRESHOLDS.get(kind, 0)), 3
        )
        for kind in KINDS
    }
    fitted = {
        "model": segmenter.model_name,
        "frames": {kind: len(sizes[kind]) for kind in KINDS},
        "frames_above": {k: sum(size >= thresholds[k] for size in sizes[k]) for k in KINDS},
        "thresholds": thresholds,
    }
    THRESHOLDS_FILE.write_text(json.dumps(fitted, indent=1) + "\n")
    print(json.dumps(fitted))


def read_wash_start_times(data_directory: Path) -> dict[str, float]:
    """Return the time of the aspirator's first use, by surgery."""
    starts_s: dict[str, float] = {}
    for row in csv.DictReader(
        (data_directory / "timelines" / "instruments.csv").read_text().splitlines()
    ):
        if row["instrument"] == "irrigation/aspiration handpiece":
            starts_s.setdefault(f"cadis-{row['surgery']}", float(row["start_s"]))
    return starts_s


def is_searched(kind: str, frame: ReferenceFrame, wash_starts_s: dict[str, float]) -> bool:
    if kind == RUPTURE:  # step detection can take either use of the aspirator for the wash
        return frame.contains_class(CORTICAL_WASH)
    if kind == VITREOUS:
        late = frame.number / VIDEO_FPS >= wash_starts_s.get(frame.surgery, np.inf)
        return late and frame.surgery not in IRREGULAR_PUPILS
    return True


if __name__ == "__main__":
    main()

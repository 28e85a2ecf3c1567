"""Copies a COCO directory of CaDIS frames, adding `lens_state` from the instrument timelines."""

import argparse
import csv
import json
from collections import defaultdict
from pathlib import Path

FRAMES_PER_S = 30
SKIPPED_S = {"cadis-25": (165, 175)}  # Its frame numbers skip 175 s of the timeline, at 165 s.
UNCERTAIN_PHACO_FRACTION = 0.2  # At the end of phaco, little or nothing is left of the nucleus.


def infer_lens_state(time_s: float, uses: dict[str, list[float]]) -> str | None:
    """`uses` has the start and end times of each instrument's contacts. None if it is unclear."""
    phaco, injector = uses["phacoemulsifier handpiece"], uses["implant injector"]
    if not phaco or not injector:
        return None
    if time_s < max(phaco) - UNCERTAIN_PHACO_FRACTION * (max(phaco) - min(phaco)):
        return "cataract"
    if max(phaco) < time_s < min(injector):
        return "empty"
    return "iol" if time_s > max(injector) else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=Path, help="a COCO directory of CaDIS frames")
    parser.add_argument("timeline", type=Path, help="instruments.csv")
    parser.add_argument("out", type=Path, help="the new COCO directory")
    arguments = parser.parse_args()
    uses: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for row in csv.DictReader(arguments.timeline.read_text().splitlines()):
        times_s = [float(row["start_s"]), float(row["end_s"])]
        uses[f"cadis-{row['surgery']}"][row["instrument"]] += times_s
    coco = json.loads((arguments.frames / "instances.json").read_bytes())
    for image in coco["images"]:
        time_s, (cut_s, skipped_s) = (
            image["frame"] / FRAMES_PER_S,
            SKIPPED_S.get(image["surgery"], (0, 0)),
        )
        time_s += skipped_s * (time_s > cut_s)
        image["lens_state"] = infer_lens_state(time_s, uses[image["surgery"]])
    arguments.out.mkdir(parents=True)
    (arguments.out / "images").symlink_to((arguments.frames / "images").resolve())
    (arguments.out / "instances.json").write_text(json.dumps(coco))


if __name__ == "__main__":
    main()

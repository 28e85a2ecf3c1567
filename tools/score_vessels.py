"""Scores eye identification by vessels: `python -m tools.score_vessels FRAMES_DIR`.

FRAMES_DIR is a COCO set whose images have `surgery` and `frame`, at 30 frames a second.
"""

import argparse
import json
from collections import defaultdict
from itertools import permutations
from pathlib import Path

import av
import numpy as np

from phacobox.analysis.eye_identity import MAX_RECENT_SAMPLES, MIN_UNMATCHED_SAMPLES
from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.video.frame import Frame
from phacobox.video.images import read_image
from phacobox.vision.segmenter import Segmenter
from phacobox.vision.vessel_features import MIN_INLIERS, VesselFeatures, extract_vessel_features

GAP_FRAMES = (150, 9000)  # from five seconds to five minutes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=Path, metavar="FRAMES_DIR")
    surgeries = [
        samples for samples in _extract_features(parser.parse_args().frames) if len(samples) >= 8
    ]
    same = [
        _count_best_inliers(
            samples[max(index - MAX_RECENT_SAMPLES, 0) : index],
            samples[index : index + MIN_UNMATCHED_SAMPLES],
        )
        for samples in surgeries
        for index in range(3, len(samples) - MIN_UNMATCHED_SAMPLES + 1)
        if GAP_FRAMES[0] <= samples[index][0] - samples[index - 1][0] <= GAP_FRAMES[1]
    ]
    other = [
        _count_best_inliers(a[-MAX_RECENT_SAMPLES:], b[:MIN_UNMATCHED_SAMPLES])
        for a, b in permutations(surgeries, 2)
    ]
    print(f"{len(surgeries)} surgeries; the threshold is {MIN_INLIERS} corners")
    for title, scores, is_same in (("Same eye", same, True), ("Another eye", other, False)):
        wrong = sum((score >= MIN_INLIERS) != is_same for score in scores)
        spread = "/".join(f"{x:.0f}" for x in np.percentile(scores, [0, 5, 50, 95, 100]))
        print(f"{title}: {wrong} wrong of {len(scores)}; least/5%/median/95%/most {spread}")


def _extract_features(directory: Path) -> list[list[tuple[int, VesselFeatures]]]:
    images = json.loads((directory / "instances.json").read_text())["images"]
    segmenter, features_by_surgery = Segmenter(callers=1), defaultdict(list)
    for image in sorted(images, key=lambda image: image["frame"]):
        rgb = read_image(directory / "images" / image["file_name"])
        analysis = FrameAnalyser(segmenter).analyse_frame(
            Frame(av.VideoFrame.from_ndarray(rgb, "rgb24"), 0)
        )
        detections = analysis.detections
        if "limbus" in detections and (
            vessels := extract_vessel_features(analysis.rgb, analysis.content_box, detections)
        ):
            features_by_surgery[image["surgery"]].append((image["frame"], vessels))
    return list(features_by_surgery.values())


def _count_best_inliers(
    before: list[tuple[int, VesselFeatures]], after: list[tuple[int, VesselFeatures]]
) -> int:
    return max(one.count_inliers(other) for _, one in before for _, other in after)


if __name__ == "__main__":
    main()

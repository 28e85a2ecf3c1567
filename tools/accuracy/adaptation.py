"""Adapts a model on 40 Chicago frames, and counts its instrument errors on the other 112.

The 40 are every fourth block of ten, because consecutive frames can show the same eye.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from phacobox.vision.segmenter import Segmenter
from phacobox_models.comparison import IOU_MARGINS, score_frame
from phacobox_models.dataset import load_coco_examples
from tools.accuracy.scoring import write_subset

BLOCK_SIZE, BLOCK_STRIDE = 10, 4
ERROR_KINDS = ("missed", "misnamed", "false")


def print_scores(directory: Path, models: dict[str, Path]) -> None:
    examples = load_coco_examples([directory])
    print(f"\n{len(examples)} frames, {sum(len(x.tips) for x in examples)} instruments\n")
    print("Model", "errors", *ERROR_KINDS, *IOU_MARGINS, sep=" | ")
    for name, model in models.items():
        segmenter = Segmenter(model)
        scores = [score_frame(segmenter, example) for example in examples]
        errors = sum((score.errors for score in scores), Counter[str]())
        areas = np.sum([score.areas for score in scores], axis=0)
        ious = [f"{intersection / union:.3f}" for intersection, union in areas]
        print(name, errors.total(), *(errors[kind] for kind in ERROR_KINDS), *ious, sep=" | ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frames", type=Path, help="the Chicago frames, as a COCO directory")
    parser.add_argument("--model", type=Path, required=True, help="one not trained on them")
    parser.add_argument("--out", type=Path, help="keep the adapted model in this directory")
    parser.add_argument("--home", type=Path, help="COCO frames on which to measure forgetting")
    arguments = parser.parse_args()
    frames = arguments.frames.resolve()
    ids = [image["id"] for image in json.loads((frames / "instances.json").read_bytes())["images"]]
    labelled_ids = {x for index, x in enumerate(ids) if index // BLOCK_SIZE % BLOCK_STRIDE == 0}
    with tempfile.TemporaryDirectory() as directory:
        labelled = write_subset(frames, Path(directory, "labelled"), "id", labelled_ids)
        rest = write_subset(frames, Path(directory, "rest"), "id", set(ids) - labelled_ids)
        adapted, started_s = arguments.out or Path(directory, "model"), time.monotonic()
        command = [sys.executable, "-m", "phacobox", "train", labelled, "--out", adapted]
        if subprocess.run([*command, "--model", arguments.model]).returncode not in (0, 1):
            sys.exit("training failed")
        wall_s, cpu_s = time.monotonic() - started_s, sum(os.times()[2:4])
        print(f"\n{len(labelled_ids)} frames: {wall_s:.0f} s wall time, {cpu_s:.0f} s CPU time")
        for scored in filter(None, (rest, arguments.home)):
            print_scores(scored, {"Base": arguments.model, "Adapted": adapted})


if __name__ == "__main__":
    main()

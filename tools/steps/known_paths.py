"""Path length on real frames moved along known paths: python -m tools.steps.known_paths DATA_DIR

A window moves over a labelled frame. Its content is given sensor noise, encoded as H.264 and
analysed by the segmentation model.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Sequence
from itertools import cycle, product
from pathlib import Path

import cv2
import numpy as np

from phacobox.analysis.pipeline import observe_video
from phacobox.constants import INSTRUMENTS, WHOLE_CASE
from phacobox.surgery.findings import find
from phacobox.surgery.observations import Observations
from phacobox.video.images import read_image
from phacobox.video.reader import VideoReader
from phacobox.video.writer import open_video_writer
from phacobox.vision.segmenter import Segmenter

DURATION_S = 6
MARGIN = np.array([64, 36])  # of the frame around the window
FRAME_COUNT = 4  # taken in turn
NOISE = 4  # grey levels
LANDMARKS = ("pupil", "phaco", "second_instrument")
PathFunction = Callable[[np.ndarray], np.ndarray]  # seconds to a shift of x + iy pixels
PATHS: dict[str, PathFunction] = {
    "circle": lambda t: 35 * np.exp(2j * np.pi * t / 3),
    "figure of eight": lambda t: 55 * np.sin(2.5 * t) + 25j * np.sin(5 * t),
    "slow line": lambda t: (t - DURATION_S / 2) * (20 + 8j),
    "still": lambda t: 0j * t,
}


def find_frames(directory: Path) -> list[Path]:
    """Return the images with all LANDMARKS, those with the pupil furthest from the edge first."""
    labelled = json.loads((directory / "instances.json").read_bytes())
    names = {category["id"]: category["name"] for category in labelled["categories"]}
    boxes = {(a["image_id"], names[a["category_id"]]): a["bbox"] for a in labelled["annotations"]}
    files = {}
    for image in labelled["images"]:
        if all((image["id"], name) in boxes for name in LANDMARKS):
            corner, size = np.reshape(boxes[image["id"], "pupil"], (2, 2))
            clearance = np.minimum(corner, [image["width"], image["height"]] - corner - size)
            files[directory / "images" / image["file_name"]] = (clearance - 2 * MARGIN).min()
    return sorted(files, key=lambda file: -files[file])


def find_tip_frames(directory: Path, tip: str) -> list[Path]:
    """Return the images where `tip` reaches furthest in, so that it stays within the window."""
    labelled = json.loads((directory / "instances.json").read_bytes())
    category = next(each["id"] for each in labelled["categories"] if each["name"] == tip)
    names = {image["id"]: image["file_name"] for image in labelled["images"]}
    labels = [label for label in labelled["annotations"] if label["category_id"] == category]
    labels.sort(key=lambda label: -min(label["bbox"][2:]))
    return [directory / "images" / names[label["image_id"]] for label in labels]


def compute_true_path_px(path_function: PathFunction, fps: float) -> float:
    return float(np.abs(np.diff(path_function(np.linspace(0, DURATION_S - 1 / fps, 5000)))).sum())


def observe_moving_image(
    rgb: np.ndarray, path_function: PathFunction, fps: int, segmenter: Segmenter
) -> Observations:
    width, height = (rgb.shape[1::-1] - 2 * MARGIN).tolist()
    size, times_s = (width, height), np.arange(DURATION_S * fps) / fps
    rng = np.random.default_rng(0)
    noise = rng.normal(0, NOISE, 2 * rgb.size).round().astype(np.int8)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory) / "moved.mp4"
        with open_video_writer(file, size) as write:
            for time_s, shift in zip(times_s.tolist(), path_function(times_s), strict=True):
                move = np.array([[1, 0, shift.real - MARGIN[0]], [0, 1, shift.imag - MARGIN[1]]])
                moved = cv2.warpAffine(rgb, move, size)
                frame_noise = noise[rng.integers(rgb.size) :][: moved.size].reshape(moved.shape)
                write(cv2.add(moved, frame_noise, dtype=cv2.CV_8U), time_s)
        return observe_video(VideoReader([file]), segmenter)


def measure_paths_px(observations: Observations) -> dict[str, float | None]:
    return {m.landmark: m.path_px for m in find(observations).metrics if m.step == WHOLE_CASE}


def print_errors(
    rgb: np.ndarray, path_name: str, fps: int, landmarks: Sequence[str], segmenter: Segmenter
) -> None:
    paths_px = measure_paths_px(observe_moving_image(rgb, PATHS[path_name], fps, segmenter))
    true_px = compute_true_path_px(PATHS[path_name], fps)
    for name in landmarks:
        px = paths_px.get(name)
        error = "lost" if px is None else f"{px / true_px - 1:+.1%}" if true_px else f"{px:.0f} px"
        print(f"| {name} | {path_name} | {fps} | {true_px:.0f} | {error} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory that holds frames/")
    parser.add_argument("--each-tip", action="store_true", help="every tip, on `train`, at 15 fps")
    arguments, segmenter = parser.parse_args(), Segmenter()
    print("| Landmark | Path | fps | True px | Error |")
    if arguments.each_tip:
        for tip in INSTRUMENTS:
            files = find_tip_frames(arguments.data / "frames" / "train", tip)
            for path_name, file in zip(PATHS, cycle(files), strict=False):
                print_errors(read_image(file), path_name, 15, [tip], segmenter)
    else:
        files = find_frames(arguments.data / "frames" / "test")[:FRAME_COUNT]
        for (path_name, fps), file in zip(product(PATHS, (15, 30, 60)), cycle(files), strict=False):
            print_errors(read_image(file), path_name, fps, LANDMARKS, segmenter)


if __name__ == "__main__":
    main()

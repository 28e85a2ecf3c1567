"""Measures the labelling tools on real frames that were not used to tune them.

python -m tools.measure_labelling SHARED_DATA MODELS_DIR

A simulated user clicks the centre of a mask's largest error, over HTTP to the real server.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from phacobox.analysis.pipeline import observe_video
from phacobox.cli.demo_site import add_accounts
from phacobox.config.loader import save_config
from phacobox.constants import ANATOMY, CLASSES, INSTRUMENTS
from phacobox.datasets.coco_reader import read_labelled_frames
from phacobox.datasets.masks import Masks, apply_occlusion, decode_runs, encode_runs, merge_by_label
from phacobox.labelling.click_refinement import MaskClick
from phacobox.labelling.frame_selection import find_candidates, select_frames
from phacobox.labelling.frame_store import IMPORTED, JPEG_QUALITY, FrameStore
from phacobox.storage.labels import FrameLabel
from phacobox.storage.store import Store
from phacobox.util.geometry import Box
from phacobox.video.images import encode_jpeg
from phacobox.video.reader import VideoReader
from phacobox.vision.coco_export import segment_image
from phacobox.vision.segmenter import Segmenter, select_best_detections
from tools.site.web_client import WebClient, run_server

CLICKS, PROPOSED, FRAME_STRIDE, STORED_HD = 3, 12, 12, (1280, 720)
LabelledImage = tuple[np.ndarray, Masks]


def compute_iou(one: np.ndarray, other: np.ndarray) -> float:
    return int(np.count_nonzero(one & other)) / max(int(np.count_nonzero(one | other)), 1)


def predict_masks(rgb: np.ndarray, segmenter: Segmenter) -> Masks:
    whole = Box(0, 0, rgb.shape[1], rgb.shape[0])
    return {
        n: x.shape.render_mask(whole)
        for n, x in select_best_detections(segment_image(rgb, segmenter)).items()
    }


def read_labelled_images(directory: Path) -> Iterator[LabelledImage]:
    for frame in read_labelled_frames(directory):
        yield frame.rgb, merge_by_label(piece for piece in frame.masks if piece[0] in CLASSES)


def resize_to_hd(rgb: np.ndarray, truth: Masks) -> LabelledImage:
    grown = {n: cv2.resize(m.view(np.uint8) * 255, STORED_HD) > 127 for n, m in truth.items()}
    return cv2.resize(rgb, STORED_HD), grown


def choose_next_click(mask: np.ndarray, truth: np.ndarray) -> MaskClick:
    deepest = []
    for adds, error_mask in ((True, truth & ~mask), (False, mask & ~truth)):
        depth = cv2.distanceTransform(np.pad(error_mask, 1).view(np.uint8), cv2.DIST_L2, 3)[
            1:-1, 1:-1
        ]
        _, most, _, (x, y) = cv2.minMaxLoc(depth)
        deepest.append((most, MaskClick(x, y, adds)))
    return max(deepest)[1]


class SimulatedLabeller:
    def __init__(self, store: Store, client: WebClient) -> None:
        self._frames, self._client = FrameStore(store), client
        self.times_ms: dict[str, list[float]] = defaultdict(list)

    def open_frame(self, rgb: np.ndarray) -> None:
        self._size = rgb.shape[1], rgb.shape[0]
        frame = self._frames.add_frame(
            IMPORTED, FrameLabel(size=self._size), encode_jpeg(rgb, JPEG_QUALITY)
        )
        self._address = f"/labels/frames/{frame.name}"
        self._post("prepare")

    def correct_mask(self, name: str, mask: np.ndarray, truth: Masks) -> list[float]:
        """Return the IoU before and after each click, ignoring pixels under instruments."""
        over = [truth[tool] for tool in truth if name in ANATOMY and tool not in ANATOMY]
        shown = ~np.logical_or.reduce([np.zeros_like(mask), *over])
        scores, clicks = [compute_iou(mask & shown, truth[name] & shown)], []
        for _ in range(CLICKS):
            clicks.append(choose_next_click(mask & shown, truth[name] & shown))
            sent = {
                "label": name,
                "mask": json.dumps(encode_runs(mask)),
                "clicks": json.dumps(clicks),
            }
            mask = decode_runs(json.loads(self._post("click", **sent))["mask"], self._size)
            scores.append(compute_iou(mask & shown, truth[name] & shown))
        return scores

    def _post(self, action: str, **form: str) -> bytes:
        start_s = time.perf_counter()
        response = self._client.post(f"{self._address}/{action}", self._client.token, **form)
        self.times_ms[action].append(1000 * (time.perf_counter() - start_s))
        return response


def measure_clicks(data: Path, models: Path, segmenter: Segmenter) -> None:
    sets = {
        "test": (
            resize_to_hd(*x)
            for x in islice(read_labelled_images(data / "frames/test"), 0, None, FRAME_STRIDE)
        ),
        "other-site": read_labelled_images(data / "frames/other-site"),
    }
    scores = defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        store = Store(Path(scratch))
        password = add_accounts(store)
        save_config(store.data_directory, {"second_look": {"models": models.resolve()}})
        with run_server(store.data_directory) as url:
            labeller = SimulatedLabeller(store, WebClient(url, "Teacher", password))
            for title, frames in sets.items():
                for rgb, truth in frames:
                    labeller.open_frame(rgb)
                    drafts, empty = predict_masks(rgb, segmenter), np.zeros(rgb.shape[:2], bool)
                    for name in truth:
                        kind = "eye" if name in ANATOMY else "instrument"
                        for start, mask in (("draft", drafts.get(name, empty)), ("nothing", empty)):
                            scores[title, kind, start].append(
                                labeller.correct_mask(name, mask, truth)
                            )
    for key, rows in sorted(scores.items()):
        print(
            *key, f"{len(rows)} masks, IoU after 0 to {CLICKS} clicks:", np.mean(rows, 0).round(2)
        )
    for action, times_ms in labeller.times_ms.items():
        spread = np.percentile(times_ms, [50, 95, 100]).round()
        print(f"{action}: median, 95th percentile and most of {len(times_ms)}, in ms:", spread)


def measure_proposals(data: Path, segmenter: Segmenter) -> None:
    """The time-lapse is the test frames in order, so each proposal has true labels."""
    seen = observe_video(VideoReader([data / "clips/surgery-timelapse.mp4"]), segmenter).frames
    selected = select_frames({"": find_candidates(seen)}, {}, {}, PROPOSED)
    tools, right = [], []
    for rgb, truth in read_labelled_images(data / "frames/test"):
        drafts, empty = (
            apply_occlusion(predict_masks(rgb, segmenter)),
            np.zeros(rgb.shape[:2], bool),
        )
        tools.append([name in truth for name in INSTRUMENTS])
        right.append(
            np.mean(
                [compute_iou(truth.get(n, empty), drafts.get(n, empty)) for n in {*truth, *drafts}]
            )
        )
    rng, shown = np.random.default_rng(0), np.array(tools)
    draws = {
        "proposed": np.searchsorted(seen["time_s"], [[pick.time_s for pick in selected]]),
        "random": np.array([rng.choice(len(tools), PROPOSED, replace=False) for _ in range(1000)]),
    }
    for title, rows in draws.items():
        covered = f"{shown[rows].any(axis=1).sum(axis=1).mean():.1f} of {shown.any(axis=0).sum()}"
        print(f"{PROPOSED} {title}: {covered} instruments, IoU {np.take(right, rows).mean():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", type=Path, help="from `phacobox models fetch`")
    arguments, segmenter = parser.parse_args(), Segmenter()
    measure_clicks(arguments.data, arguments.models, segmenter)
    measure_proposals(arguments.data, segmenter)


if __name__ == "__main__":
    main()

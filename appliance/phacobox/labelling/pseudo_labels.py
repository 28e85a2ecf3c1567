"""Labels frames of a stored case for training, from the model's output and any corrected steps.

Whatever cannot be decided is labelled OTHER_INSTRUMENT, which the loss ignores.
"""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser
from phacobox.constants import ANATOMY, CLASS_INDEX, DETECTION_THRESHOLD, TYPICAL_LIMBUS_MM
from phacobox.datasets.coco_reader import OTHER_INSTRUMENT, LabelledFrame
from phacobox.datasets.masks import Masks, apply_occlusion, compute_mask_iou, merge_by_label
from phacobox.storage.case_directory import CaseDirectory
from phacobox.surgery.detections import INSTRUMENT_COLUMNS, is_at_eye, remove_static_detections
from phacobox.surgery.eye_geometry import AT_EYE_RADII
from phacobox.surgery.steps.timeline import Step, validate_steps
from phacobox.util.geometry import Box
from phacobox.video.seek import make_interval_reader
from phacobox.vision.coco_export import segment_image
from phacobox.vision.segmenter import Detection, Segmenter, select_best_detections

STEP_HANDPIECES = {
    "phaco": "phaco",
    "irrigation_aspiration": "irrigation_aspiration",
    "inject_lens": "lens_injector",
    "remove_viscoelastic": "irrigation_aspiration",
}
HANDPIECES = sorted(set(STEP_HANDPIECES.values()))
FRAMES_PER_HANDPIECE_STEP, FRAMES_PER_OTHER_STEP, FRAMES_PER_UNCORRECTED_CASE = 4, 1, 6
MIN_CANDIDATE_SCORE, MIN_CONFIDENT_SCORE = 0.15, 0.8
STABILITY_INTERVAL_S, MIN_ANATOMY_IOU, MIN_INSTRUMENT_IOU = 0.1, 0.8, 0.3
MIN_HANDPIECE_WIDTH_MM = 1.1  # A cannula or a chopper is thinner, and a sleeve is thicker.
STATIC_WINDOW_S, STATIC_RADII = 5.0, 0.1
IMAGE_WIDTH_PX, IGNORED_MARGIN_PX = 960, 10


def generate_pseudo_labels(
    directory: CaseDirectory, segmenter: Segmenter
) -> Iterator[LabelledFrame]:
    video, observations = directory.find_video(), directory.load_observations()
    if not (video and observations):
        return
    steps, rows = load_corrected_steps(directory), observations.frames
    moving = remove_static_detections(rows)
    is_static = moving["score"] != rows["score"]
    read_interval = make_interval_reader([video], [0.0])
    for time_s, step in _select_times(moving, is_static.any(axis=1), steps):
        frames = read_interval(time_s, time_s + 1)
        first = next(frames, None)
        second = next((x for x in frames if x.time_s >= time_s + STABILITY_INTERVAL_S), None)
        if not (first and second and first.size == second.size):
            continue
        box = FrameAnalyser(segmenter).analyse_frame(first).content_box
        scale = min(IMAGE_WIDTH_PX / box.width, 1)
        size = round(box.width * scale), round(box.height * scale)
        rgb, next_rgb = first.to_rgb(size, box), second.to_rgb(size, box)
        is_recent = np.abs(rows["time_s"] - time_s)[:, None] < STATIC_WINDOW_S
        static_tips = (rows["point"][is_static & is_recent] - box[:2]) * scale
        detections = segment_image(rgb, segmenter), segment_image(next_rgb, segmenter)
        if masks := label_frame(Box(0, 0, *size), *detections, step, static_tips):
            lens_state = get_lens_state(steps, time_s)
            yield LabelledFrame(rgb, list(masks.items()), directory.id, {}, lens_state)


def load_corrected_steps(directory: CaseDirectory) -> list[Step]:
    """Return only steps that a teacher corrected or confirmed."""
    annotations = directory.load_annotations()
    steps = annotations.steps if annotations.steps and "steps" in annotations.teacher_fields else []
    return validate_steps((step.step, step.start_s, step.end_s) for step in steps)


def get_lens_state(steps: Sequence[Step], time_s: float) -> str:
    """Return one of LENS_STATES, or "" if `steps` leave it open."""
    started = {step.step for step in steps if step.start_s <= time_s}
    unfinished = {step.step for step in steps if step.end_s > time_s}
    if "phaco" in unfinished:
        return "cataract"
    if "inject_lens" in started - unfinished:
        return "iol"
    return "empty" if "phaco" in started and "inject_lens" in unfinished - started else ""


def label_frame(
    box: Box,
    detections: list[Detection],
    next_detections: list[Detection],
    step: str | None,
    static_tips: np.ndarray,
) -> Masks | None:
    """Return None if the frame is unreliable or teaches nothing. `step` is the corrected step."""
    best, next_best = select_best_detections(detections), select_best_detections(next_detections)
    if not best.keys() & next_best.keys() >= set(ANATOMY):
        return None
    anatomy = {name: best[name].shape.render_mask(box) for name in ANATOMY}
    ious = [compute_mask_iou(anatomy[n], next_best[n].shape.render_mask(box)) for n in ANATOMY]
    if min(ious) < MIN_ANATOMY_IOU or min(best[n].score for n in ANATOMY) < MIN_CONFIDENT_SCORE:
        return None
    limbus = best["limbus"].shape
    assert limbus.axes
    radius = limbus.axes[0] / 2
    disc = cv2.circle(
        np.zeros(box.size[::-1], np.uint8), limbus.point.astype(int).tolist(), int(radius), [1], -1
    )
    later = _list_instruments(next_detections, box)
    labels: list[tuple[str, np.ndarray]] = []
    handpieces, has_static = [], False
    for detection, mask in _list_instruments(detections, box):
        name, tip = detection.name, detection.shape.point
        if (np.linalg.norm(static_tips - tip, axis=1) < STATIC_RADII * radius).any():
            has_static = True  # Left as background, it is a hard negative.
            continue
        matches = [x for x, other in later if compute_mask_iou(mask, other) >= MIN_INSTRUMENT_IOU]
        is_tracked = matches and np.linalg.norm(tip - limbus.point) < AT_EYE_RADII * radius
        depth_px = cv2.distanceTransform(disc * mask, cv2.DIST_L2, 3).max()
        width_mm = float(depth_px / radius * TYPICAL_LIMBUS_MM)
        # The model can misname a handpiece confidently for a whole case, so only a step names it.
        is_handpiece = name in HANDPIECES or (
            step in STEP_HANDPIECES and width_mm >= MIN_HANDPIECE_WIDTH_MM
        )
        if is_tracked and is_handpiece:
            handpieces.append((width_mm, len(labels)))
        is_confident = is_tracked and all(
            x.name == name and x.score >= MIN_CONFIDENT_SCORE for x in (detection, matches[0])
        )
        labels.append((name if is_confident and not is_handpiece else OTHER_INSTRUMENT, mask))
    if step in STEP_HANDPIECES:
        if not handpieces:  # A missed handpiece would be learned as background.
            return None
        index = max(handpieces)[1]
        labels[index] = STEP_HANDPIECES[step], labels[index][1]
    masks = merge_by_label(labels)
    if not (has_static or masks.keys() - {OTHER_INSTRUMENT}):
        return None
    if (ignored := masks.pop(OTHER_INSTRUMENT, None)) is not None:
        kernel = np.ones((2 * IGNORED_MARGIN_PX + 1,) * 2, np.uint8)
        ignored = cv2.dilate(ignored.view(np.uint8), kernel).view(bool)
        masks[OTHER_INSTRUMENT] = ignored & ~np.any(list(masks.values()), axis=0)
    return apply_occlusion(anatomy | masks)


def _list_instruments(detections: list[Detection], box: Box) -> list[tuple[Detection, np.ndarray]]:
    """Return each instance once, with its likeliest class. `detections` are sorted best first."""
    instances: dict[int, Detection] = {}
    for detection in detections:
        if detection.name not in ANATOMY and detection.score >= MIN_CANDIDATE_SCORE:
            instances.setdefault(id(detection.shape), detection)
    return [(detection, detection.shape.render_mask(box)) for detection in instances.values()]


def _select_times(
    rows: np.ndarray, has_static: np.ndarray, steps: Sequence[Step]
) -> Iterator[tuple[float, str | None]]:
    """Yield evenly spaced times at which the stored analysis saw an instrument, with their step."""
    times_s = rows["time_s"]
    is_seen = (rows["score"][:, INSTRUMENT_COLUMNS] >= DETECTION_THRESHOLD) & is_at_eye(rows)
    columns = [CLASS_INDEX[name] - len(ANATOMY) for name in HANDPIECES]
    has_instrument, has_handpiece = is_seen.any(axis=1), is_seen[:, columns].any(axis=1)
    for name in dict.fromkeys(step.step for step in steps) or [None]:
        is_candidate, count = has_instrument | has_static, FRAMES_PER_UNCORRECTED_CASE
        if name:
            intervals = [
                (x.start_s <= times_s) & (times_s < x.end_s) for x in steps if x.step == name
            ]
            is_candidate, count = np.any(intervals, axis=0) & has_instrument, FRAMES_PER_OTHER_STEP
        if name in STEP_HANDPIECES:
            count = FRAMES_PER_HANDPIECE_STEP
            if (is_candidate & has_handpiece).sum() >= count:
                is_candidate &= has_handpiece
        if len(candidates_s := times_s[is_candidate]):
            quantiles = (np.arange(count) + 0.5) / count
            for time_s in np.unique(np.quantile(candidates_s, quantiles, method="nearest")):
                yield float(time_s), name

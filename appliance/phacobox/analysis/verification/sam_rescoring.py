"""Measures the signs again, on the masks that SAM 2 tracks through an interval."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np

from phacobox.analysis.frame_analyser import FrameAnalyser, FrameAnalysis
from phacobox.surgery.complications.kinds import PROLAPSE
from phacobox.surgery.complications.scores import compute_risk_curve
from phacobox.surgery.observations import get_risk_slot
from phacobox.video.frame import Frame
from phacobox.vision.sam import SAM_PX, SamModel
from phacobox.vision.segmenter import Segmenter
from phacobox.vision.signs.eye_crop import compute_eye_box, crop_square
from phacobox.vision.signs.measure import DETECTORS, measure_signs
from phacobox.vision.signs.sam_refinement import SamRefiner


def analyse_scored_frames(frames: Iterable[Frame], segmenter: Segmenter) -> Iterator[FrameAnalysis]:
    """Analyse only the first frame of each risk slot."""
    analyser, slot = FrameAnalyser(segmenter), None
    for frame in frames:
        if slot != (slot := get_risk_slot(frame.time_s)):
            yield analyser.analyse_frame(frame)


def crop_eye_image(analysis: FrameAnalysis, side_px: int) -> np.ndarray | None:
    box = compute_eye_box(analysis.detections, analysis.content_box)
    return box and crop_square(analysis.frame, analysis.content_box, box, side_px)


def rescore_frames(
    analyses: Iterable[FrameAnalysis], sam: SamModel, kinds: Iterable[str]
) -> Iterator[np.ndarray]:
    """Yield a RISK_DTYPE record for each analysis."""
    refiner = SamRefiner(sam)
    detectors = {kind: DETECTORS[kind] for kind in kinds}
    for analysis in analyses:
        eye_crop, rgb = analysis.eye_crop, crop_eye_image(analysis, SAM_PX)
        if eye_crop is None or rgb is None:
            refiner.reset()
        else:
            embedding = sam.encode_image(rgb)
            eye_crop = refiner.refine_masks(eye_crop, embedding)
            if PROLAPSE in detectors:
                detectors[PROLAPSE] = partial(refiner.find_prolapses, embedding=embedding)
        yield measure_signs(analysis.frame.time_s, eye_crop, detectors)


def compute_sam_score(analyses: Iterable[FrameAnalysis], sam: SamModel, kind: str) -> float | None:
    """Return the highest risk on SAM 2's masks, or None if it cannot be measured."""
    records = np.concatenate(list(rescore_frames(analyses, sam, [kind])))
    risk = compute_risk_curve(records, kind).risk
    return float(np.nanmax(risk)) if np.isfinite(risk).any() else None

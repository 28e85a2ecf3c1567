"""Verifies the flags of a case with SAM 2 and the VLM."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from phacobox.analysis.eye_region import EyeRegionMask
from phacobox.analysis.verification import sam_rescoring
from phacobox.analysis.verification.model_loader import open_sam, open_vlm
from phacobox.analysis.verification.qualification import load_qualified_kinds, passes_colour_test
from phacobox.config.privacy import Region
from phacobox.config.verification import VerificationSettings
from phacobox.errors import InputError
from phacobox.surgery.complications.flags import Flag, find_complications
from phacobox.surgery.complications.kinds import KINDS, StepSpan
from phacobox.surgery.complications.scores import HALF_WINDOW_S
from phacobox.surgery.complications.verdicts import passes_sam
from phacobox.surgery.complications.verification_result import FlagVerification, VerificationResult
from phacobox.surgery.observations import RISK_INTERVAL_S, Observations, get_risk_slot
from phacobox.video.images import encode_jpeg
from phacobox.video.seek import IntervalReader
from phacobox.vision.sam import SamModel
from phacobox.vision.segmenter import Segmenter
from phacobox.vision.signs.eye_crop import compute_eye_box, crop_square
from phacobox.vision.vlm_client import VlmClient, VlmError
from phacobox.vision.vlm_prompts import VLM_IMAGE_PX, query_complication

CHECKPOINT_INTERVAL_ROWS = 100


@dataclass(frozen=True)
class FlagVerifier:
    read_interval: IntervalReader
    segmenter: Segmenter
    settings: VerificationSettings
    on_progress: Callable[[float], object] = lambda fraction: None
    site_directory: Path | None = None  # Holds a unit's own qualification records.
    blank_regions: Sequence[Region] = ()

    def verify_flags(
        self, observations: Observations, steps: Sequence[StepSpan], file: Path
    ) -> VerificationResult:
        """Save to `file` after each flag, and resume from it after an interruption.

        A model that is missing or fails leaves a notice, and its remaining flags unverified.
        """
        result = VerificationResult.load(file) or VerificationResult()
        result.finished, result.notices = False, []
        result.whole_case = whole_case = self.settings.whole_case
        sam = None
        if whole_case or find_complications(observations, steps, result).flags:
            sam = self._load_sam(result)
        if sam and whole_case:
            self._track_whole_case(observations, sam, result, file)
        flags = find_complications(observations, steps, result).flags
        with ExitStack() as stack:
            vlm = self._load_vlm(result, stack) if flags else None
            for index, flag in enumerate(flags):
                self.on_progress(index / len(flags))
                if not (verification := result.find_flag(flag.kind, flag.start_s, flag.end_s)):
                    verification = self._measure_flag(flag, sam)
                    result.looks.append(verification)
                if vlm and vlm.is_alive and not verification.answer:
                    _query_vlm(vlm, verification, result)
                result.save(file)
            result.vlm_missed = bool(flags) and not (vlm and vlm.is_alive)
        result.finished = True
        result.save(file)
        return result

    def _load_sam(self, result: VerificationResult) -> SamModel | None:
        try:
            sam = open_sam(self.settings)
        except InputError:
            result.notices.append("SAM 2 could not be loaded; `phacobox models check` says why.")
            return None
        if sam and sam.identity != result.sam_identity:
            result.looks, result.risks = [], result.risks[:0]
        if sam:
            result.sam, result.sam_identity = sam.name, sam.identity
            result.sam_kinds = self._load_qualified_kinds(sam.identity)
        return sam

    def _load_qualified_kinds(self, identity: str) -> list[str]:
        return load_qualified_kinds(identity, self.settings.models, self.site_directory)

    def _load_vlm(self, result: VerificationResult, stack: ExitStack) -> VlmClient | None:
        try:
            if (vlm := open_vlm(self.settings)) is None:
                return None
            stack.enter_context(vlm)
            kinds = self._load_qualified_kinds(vlm.identity)
            if kinds and not passes_colour_test(vlm, question_count=2):
                raise VlmError("is qualified, but now fails the colour test")
        except VlmError as error:
            result.notices.append(f"The VLM {error}.")
            return None
        if (vlm.name, kinds) != (result.vlm, result.vlm_kinds):
            result.vlm, result.vlm_kinds = vlm.name, kinds
            for verification in result.looks:
                verification.answer = None
        return vlm

    def _measure_flag(self, flag: Flag, sam: SamModel | None) -> FlagVerification:
        """SAM 2 tracks only the window that gave the score, so all flags cost the same."""
        verification = FlagVerification(flag.kind, flag.frame_s)
        margin_s = HALF_WINDOW_S if sam else RISK_INTERVAL_S / 2
        frames = self.read_interval(max(flag.frame_s - margin_s, 0), flag.frame_s + margin_s)
        analyses = list(sam_rescoring.analyse_scored_frames(frames, self.segmenter))
        with_eye = [analysis for analysis in analyses if analysis.eye_crop]
        nearest = min(with_eye, key=lambda x: abs(x.frame.time_s - flag.frame_s), default=None)
        if nearest and (box := compute_eye_box(nearest.detections, nearest.content_box)):
            rgb = crop_square(nearest.frame, nearest.content_box, box, VLM_IMAGE_PX)
            mask = EyeRegionMask(nearest.record, self.blank_regions)
            verification.picture = encode_jpeg(mask.mask_image(rgb, nearest.frame.time_s, box), 90)
        if sam and with_eye:
            verification.sam_score = sam_rescoring.compute_sam_score(analyses, sam, flag.kind)
        return verification

    def _track_whole_case(
        self, observations: Observations, sam: SamModel, result: VerificationResult, file: Path
    ) -> None:
        next_slot = get_risk_slot(result.risks["time_s"][-1]) + 1 if len(result.risks) else 0
        frames = self.read_interval(next_slot * RISK_INTERVAL_S, observations.source.duration_s)
        analyses = sam_rescoring.analyse_scored_frames(frames, self.segmenter)
        for row in sam_rescoring.rescore_frames(analyses, sam, KINDS):
            result.risks = np.append(result.risks, row)
            self.on_progress(len(result.risks) / max(len(observations.risks), len(result.risks)))
            if len(result.risks) % CHECKPOINT_INTERVAL_ROWS == 0:
                result.save(file)


def _query_vlm(vlm: VlmClient, verification: FlagVerification, result: VerificationResult) -> None:
    dismissed = verification.kind in result.sam_kinds and not passes_sam(verification.sam_score)
    try:
        if verification.picture and not dismissed:
            verification.answer = query_complication(vlm, verification.kind, verification.picture)
    except VlmError as error:
        if (notice := f"The VLM {error}.") not in result.notices:
            result.notices.append(notice)

"""The pipeline behind `analyze`, `batch` and the service's jobs: observe, find, verify, write."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from phacobox.analysis.case_detection import OperationFinder
from phacobox.analysis.frame_analyser import FrameAnalyser, FrameAnalysis
from phacobox.analysis.observation_builder import ObservationBuilder
from phacobox.analysis.results import write_results
from phacobox.analysis.verification.verifier import FlagVerifier
from phacobox.config.schema import Config
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE, VerificationResult
from phacobox.surgery.findings import Findings, find
from phacobox.surgery.observations import (
    RISK_INTERVAL_S,
    Observations,
    ObservationSource,
    merge_observations,
)
from phacobox.surgery.result_schema import CaseResult
from phacobox.surgery.steps.priors import Priors
from phacobox.video.reader import VideoReader
from phacobox.video.seek import read_missing_frames
from phacobox.vision.segmenter import Segmenter

SAME_FRAME_S = 0.002
DEFAULT_PAUSE_S = Config().cases.pause_minutes * 60

FrameCallback = Callable[[FrameAnalysis], object]


def observe_video(
    video: VideoReader,
    segmenter: Segmenter,
    frame_callbacks: Sequence[FrameCallback] = (),
    pause_s: float | None = DEFAULT_PAUSE_S,
) -> Observations:
    """`pause_s` is the absence of an eye that ends a case. None takes `video` as one case."""
    builder = ObservationBuilder()
    if finder := OperationFinder(pause_s) if pause_s else None:
        frame_callbacks = [finder.add_frame, *frame_callbacks]
    for analysis in FrameAnalyser(segmenter).analyse_frames(video.read_frames(fast_decode=True)):
        builder.add_frame(analysis)
        for callback in frame_callbacks:
            callback(analysis)
    source = ObservationSource(
        duration_s=video.duration_s,
        model=segmenter.model_name,
        backend=segmenter.backend_name,
        simulated=video.simulated,
        part_starts_s=video.part_starts_s,
        notices=video.notices,
    )
    observations = builder.build_observations(source)
    observations.later_case_starts_s = finder.finish_recording() if finder else []
    return observations


def observe_missing_frames(
    video: Path, known: Observations, segmenter: Segmenter, progress: Callable[[float], None]
) -> Observations:
    """Return `known` plus the frames of `video` that it lacks, such as those skipped live."""
    times_s, builder = known.frames["time_s"].tolist(), ObservationBuilder()

    def is_known(time_s: float) -> bool:
        index = bisect_left(times_s, time_s - SAME_FRAME_S)
        return index < len(times_s) and times_s[index] <= time_s + SAME_FRAME_S

    for analysis in FrameAnalyser(segmenter).analyse_frames(read_missing_frames(video, is_known)):
        builder.add_frame(analysis)
        progress(analysis.frame.time_s / known.source.duration_s)
    added = builder.build_observations(known.source)
    # Risks are measured on one frame per interval, and `known` may have used another.
    window_s = added.risks["time_s"] + np.array([[-0.75], [0.75]]) * RISK_INTERVAL_S
    added.risks = added.risks[np.equal(*np.searchsorted(known.risks["time_s"], window_s))]
    return merge_observations([known, added], known.source)


def needs_verification(findings: Findings, whole_case: bool) -> bool:
    """Return whether a flag is unverified, or `whole_case` tracking is on and has not finished."""
    if not (complications := findings.complications):
        return False
    result = complications.verification
    is_tracked = result and result.finished and result.whole_case
    return bool(complications.pending_flags) or (whole_case and not is_tracked)


@dataclass(frozen=True)
class CasePipeline:
    """The stages after `observe_video`, for one result directory and what users entered."""

    directory: Path
    steps: Sequence[tuple[str, float, float]] | None = None  # None: detect them.
    technique: str | None = None
    limbus_mm: float | None = None
    surgeon: str | None = None
    date: str | None = None
    extra: Mapping[str, object] = field(default_factory=dict)  # More fields for result.json.
    step_priors: Mapping[str, Priors] = field(default_factory=dict)  # By segmentation model.

    def compute_findings(self, observations: Observations, *, verified: bool = True) -> Findings:
        """`verified` applies the stored verification result, if there is one."""
        file = self.directory / VERIFICATION_FILE
        return find(
            observations,
            self.steps,
            technique=self.technique,
            limbus_mm=self.limbus_mm,
            second_look=VerificationResult.load(file) if verified else None,
            step_priors=self.step_priors.get(observations.source.model),
        )

    def write_results(
        self, observations: Observations, findings: Findings, *, observations_changed: bool
    ) -> CaseResult:
        return write_results(
            self.directory,
            observations,
            findings,
            surgeon=self.surgeon,
            date=self.date,
            extra=self.extra,
            observations_changed=observations_changed,
        )

    def verify_flags(
        self, observations: Observations, verifier: FlagVerifier
    ) -> VerificationResult:
        steps = self.compute_findings(observations).steps
        return verifier.verify_flags(observations, steps, self.directory / VERIFICATION_FILE)

    def run_stages(
        self, observations: Observations, verifier: FlagVerifier
    ) -> Iterator[CaseResult]:
        """Write and yield the result of new `observations`, and again after any verification."""
        findings = self.compute_findings(observations, verified=False)
        result = self.write_results(observations, findings, observations_changed=True)
        (self.directory / VERIFICATION_FILE).unlink(missing_ok=True)  # Of an earlier analysis.
        yield result
        if needs_verification(findings, verifier.settings.whole_case):
            self.verify_flags(observations, verifier)
            findings = self.compute_findings(observations)
            yield self.write_results(observations, findings, observations_changed=False)

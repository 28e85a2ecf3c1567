"""Computes flags from observations and steps. It is rerun after each correction."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from phacobox.surgery.complications.kinds import (
    KINDS,
    Span,
    StepSpan,
    get_baseline_end_s,
    get_search_window,
)
from phacobox.surgery.complications.scores import (
    RiskCurve,
    RiskSegment,
    compute_risk_curve,
    find_risk_segments,
)
from phacobox.surgery.complications.verdicts import (
    UNVERIFIED,
    decide_outcome,
    decide_verdicts,
    explain_flag,
)
from phacobox.surgery.complications.verification_result import VerificationResult, VlmAnswer
from phacobox.surgery.observations import Observations

MAX_SEGMENTS = 5  # of each kind, as in the paper


@dataclass
class Flag:
    """A moment for a surgeon to review, never a diagnosis."""

    kind: str
    start_s: float
    end_s: float
    frame_s: float  # the frame that shows it best
    score: float  # the highest risk, in thresholds: 1 is just enough to flag
    verdict: str = UNVERIFIED  # or confirmed or dismissed, by the models alone
    reason: str = ""
    sam_score: float | None = None
    answer: VlmAnswer | None = None
    image: bytes = field(default=b"", repr=False)  # a JPEG of the eye, from verification


@dataclass
class ComplicationSearch:
    """The search for one kind of complication."""

    kind: str
    spans: list[Span]
    description: str  # completes "Searched ..."
    measured_s: float  # the time in `spans` that has a risk score
    outcome: str  # not_measured, partly_measured, no_flag, unverified, confirmed or dismissed
    curve: RiskCurve  # over the whole case, searched or not


@dataclass
class Complications:
    flags: list[Flag]  # in order of time
    searches: dict[str, ComplicationSearch]  # by kind
    verification: VerificationResult | None
    pending_flags: list[Flag]  # not yet verified

    def to_json(self) -> dict[str, Any]:
        """Return the complication fields of result.json."""
        verification = self.verification or VerificationResult()
        return {
            "flags": [_serialise_flag(flag) for flag in self.flags],
            "searches": [_serialise_search(search) for search in self.searches.values()],
            "second_look": {
                "sam": verification.sam or None,
                "whole_case": bool(len(verification.risks)),
                "vlm": verification.vlm or None,
                "vlm_passed_check": len(verification.vlm_kinds) == len(KINDS),
                "sam_qualified": verification.sam_kinds,
                "vlm_qualified": verification.vlm_kinds,
                "flags_waiting": len(self.pending_flags),
                "notices": verification.notices,
            },
        }


def find_complications(
    observations: Observations,
    steps: Iterable[StepSpan],
    second_look: VerificationResult | None = None,
) -> Complications:
    steps = list(steps)
    verification = second_look or VerificationResult()
    tracked_s = verification.risks["time_s"].max(initial=-1)
    risks = np.append(
        verification.risks, observations.risks[observations.risks["time_s"] > tracked_s]
    )
    curves = {kind: compute_risk_curve(risks, kind, get_baseline_end_s(steps)) for kind in KINDS}
    duration_s = observations.source.duration_s
    complications = Complications([], {}, second_look, [])
    for kind in KINDS:
        spans, description = get_search_window(kind, steps, duration_s)
        flags, segments = [], find_risk_segments(curves[kind], spans)
        qualified = kind in verification.sam_kinds, kind in verification.vlm_kinds
        if len(verification.risks) and not qualified[0]:  # SAM 2 may add flags, but remove none.
            own_curve = compute_risk_curve(observations.risks, kind, get_baseline_end_s(steps))
            own = find_risk_segments(own_curve, spans)
            segments = own + [x for x in segments if not any(_overlaps(x, y) for y in own)]
        for segment in segments[:MAX_SEGMENTS]:
            flags.append(flag := Flag(kind, *segment))
            if flag_verification := verification.find_flag(kind, flag.start_s, flag.end_s):
                flag.frame_s, flag.image = flag_verification.frame_s, flag_verification.picture
                flag.sam_score, flag.answer = flag_verification.sam_score, flag_verification.answer
            else:
                complications.pending_flags.append(flag)
        responses = [(flag.sam_score, flag.answer) for flag in flags]
        verdicts = decide_verdicts(kind, responses, *qualified)
        for flag, verdict in zip(flags, verdicts, strict=True):
            flag.verdict = verdict
            flag.reason = explain_flag(kind, flag.score, flag.sam_score, flag.answer, *qualified)
        measured_s = curves[kind].get_measured_s(spans)
        fraction = measured_s / max(sum(end - start for start, end in spans), 1e-3)
        outcome = decide_outcome(verdicts, fraction, len(segments) - len(flags))
        complications.searches[kind] = ComplicationSearch(
            kind, spans, description, measured_s, outcome, curves[kind]
        )
        complications.flags += flags
    complications.flags.sort(key=lambda flag: flag.start_s)
    return complications


def _overlaps(one: RiskSegment, other: RiskSegment) -> bool:
    return one.start_s <= other.end_s and other.start_s <= one.end_s


def _serialise_flag(flag: Flag) -> dict[str, Any]:
    return {
        "kind": flag.kind,
        "start_s": round(flag.start_s, 2),
        "end_s": round(flag.end_s, 2),
        "verdict": flag.verdict,
        "frame_s": round(flag.frame_s, 2),
        "score": round(flag.score, 2),
        "sam_score": None if flag.sam_score is None else round(flag.sam_score, 2),
        "vlm": flag.answer and vars(flag.answer),
        "reason": flag.reason,
    }


def _serialise_search(search: ComplicationSearch) -> dict[str, Any]:
    return {
        "kind": search.kind,
        "outcome": search.outcome,
        "searched": search.description,
        "spans_s": [[round(start, 2), round(end, 2)] for start, end in search.spans],
        "searched_s": round(sum(end - start for start, end in search.spans), 1),
        "measured_s": round(float(search.measured_s), 1),
    }

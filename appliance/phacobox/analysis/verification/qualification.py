"""A model decides flags of a kind only after its exact weights pass on reviewed, real flags."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import cv2
import numpy as np
from pydantic import TypeAdapter

from phacobox.analysis.verification.qualification_examples import QualificationExample
from phacobox.surgery.complications.kinds import KINDS
from phacobox.surgery.complications.verdicts import compute_support, passes_sam
from phacobox.util.files import write_file
from phacobox.util.formats import FORMAT_VERSION
from phacobox.video.images import encode_jpeg
from phacobox.vision.vlm_client import VlmClient, VlmError
from phacobox.vision.vlm_prompts import PROMPTS, VLM_IMAGE_PX, query_complication

CHECKS_DIRECTORY = "checks"
COLOURS = {"green": (0, 170, 0), "blue": (0, 0, 230), "red": (220, 0, 0), "yellow": (255, 230, 0)}
SYNTHETIC, REVIEWED = "drawn", "reviewed"
# A dismissal can hide a complication, so sensitivity matters most. Reviewed negatives are hard:
# each was a false positive of the risk score.
MIN_SENSITIVITY, MIN_SPECIFICITY = 0.8, {SYNTHETIC: 0.8, REVIEWED: 0.5}
MIN_EXAMPLES = {SYNTHETIC: 5, REVIEWED: 10}  # Both positives and negatives.


@dataclass(frozen=True)
class QualificationCounts:
    source: str
    kind: str
    found: int
    positives: int
    cleared: int
    negatives: int

    @property
    def failed(self) -> bool:
        """Too few examples neither pass nor fail."""
        min_count, min_specificity = MIN_EXAMPLES[self.source], MIN_SPECIFICITY[self.source]
        if self.positives >= min_count and self.found < MIN_SENSITIVITY * self.positives:
            return True
        return self.negatives >= min_count and self.cleared < min_specificity * self.negatives

    @property
    def passed(self) -> bool:
        return not self.failed and min(self.positives, self.negatives) >= MIN_EXAMPLES[self.source]


@dataclass(frozen=True)
class Qualification:
    """The field names are those of the stored record."""

    sees: bool  # The basic test: colours for a VLM, a simulated pupil for SAM 2.
    tallies: list[QualificationCounts]

    @property
    def failed(self) -> bool:
        return not self.sees or any(counts.failed for counts in self.tallies)

    @property
    def kinds(self) -> list[str]:
        """The kinds of flag that the model may decide."""
        passed = {x.kind for x in self.tallies if x.source == REVIEWED and x.passed}
        passed -= {counts.kind for counts in self.tallies if counts.failed}
        return [kind for kind in KINDS if self.sees and kind in passed]


def qualify_vlm(
    vlm: VlmClient,
    synthetic: Sequence[QualificationExample],
    reviewed: Sequence[QualificationExample],
    on_example: Callable[[], object] = lambda: None,
) -> Qualification:
    """A kind that fails on the synthetic examples is not tested on the reviewed ones."""
    if not passes_colour_test(vlm, len(COLOURS)):
        return Qualification(False, [])
    tallies = []
    for kind in KINDS:
        for source, examples in ((SYNTHETIC, synthetic), (REVIEWED, reviewed)):
            outcomes = []
            for example in (x for x in examples if x.kind == kind):
                outcomes.append((example.present, _is_answer_correct(vlm, example)))
                on_example()
            tallies.append(counts := _count_outcomes(source, kind, outcomes))
            if counts.failed:
                break
    return Qualification(True, tallies)


def score_sam(identity: str, reviewed: Sequence[QualificationExample]) -> list[QualificationCounts]:
    """Use the scores that these weights gave on the video when each flag was verified."""
    scored = [example for example in reviewed if identity in example.sam_scores]
    outcomes: dict[str, list[tuple[bool, bool]]] = {kind: [] for kind in KINDS}
    for x in scored:
        outcomes[x.kind].append((x.present, passes_sam(x.sam_scores[identity]) == x.present))
    return [_count_outcomes(REVIEWED, kind, outcomes[kind]) for kind in KINDS]


def passes_colour_test(vlm: VlmClient, question_count: int) -> bool:
    """A model whose projector failed to load still answers, but identically for every image."""
    fields = {"colour": {"type": "string", "enum": sorted(COLOURS)}}
    for name, colour in list(COLOURS.items())[:question_count]:
        white = np.full((VLM_IMAGE_PX, VLM_IMAGE_PX, 3), 255, np.uint8)
        disc = cv2.circle(white, (VLM_IMAGE_PX // 2,) * 2, VLM_IMAGE_PX // 3, colour, cv2.FILLED)
        prompt = "What colour is the circle? Answer in JSON."
        if vlm.query_image(encode_jpeg(disc), prompt, fields)["colour"] != name:
            return False
    return True


def save_qualification(directory: Path, identity: str, qualification: Qualification) -> None:
    """`directory` is the models directory or, since that may be read-only, a site directory."""
    file = _get_record_path(directory, identity)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_file(file, json.dumps({"format": FORMAT_VERSION, **asdict(qualification)}, indent=1))


def load_qualified_kinds(identity: str, models: Path, site_directory: Path | None) -> list[str]:
    """A unit's own record, in `site_directory`, overrides one that came with the models."""
    for directory in filter(None, (site_directory, models)):
        try:
            content = _get_record_path(directory, identity).read_bytes()
            return TypeAdapter(Qualification).validate_json(content).kinds
        except FileNotFoundError:
            continue
        except (OSError, ValueError, KeyError):
            break
    return []


def _get_record_path(directory: Path, identity: str) -> Path:
    key = json.dumps([identity, PROMPTS]).encode()
    return directory / CHECKS_DIRECTORY / f"{hashlib.sha256(key).hexdigest()[:24]}.json"


def _count_outcomes(
    source: str, kind: str, outcomes: Iterable[tuple[bool, bool]]
) -> QualificationCounts:
    """Each outcome is whether the sign was present, and whether the model was correct."""
    correct: dict[bool, list[bool]] = {True: [], False: []}
    for is_present, is_correct in outcomes:
        correct[is_present].append(is_correct)
    counts = [count(correct[is_present]) for is_present in (True, False) for count in (sum, len)]
    return QualificationCounts(source, kind, *counts)


def _is_answer_correct(vlm: VlmClient, example: QualificationExample) -> bool:
    try:
        answer = query_complication(vlm, example.kind, example.jpeg)
    except VlmError:
        if not vlm.is_alive:
            raise
        return False
    return (compute_support(example.kind, answer) > 0) == example.present

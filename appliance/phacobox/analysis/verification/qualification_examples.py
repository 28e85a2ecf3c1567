"""Images with a known answer: reviewed flags, and synthetic signs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count, islice, product
from pathlib import Path

import numpy as np

from phacobox.errors import InputError
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.simulator.signs import MaskedEye, SignSpec, draw_sign
from phacobox.surgery.complications.kinds import KINDS, RUPTURE
from phacobox.surgery.complications.verification_result import VERIFICATION_FILE, VerificationResult
from phacobox.surgery.result_schema import RESULT_FILE, read_result
from phacobox.util.files import write_file
from phacobox.video.frame import resize_antialiased
from phacobox.video.images import encode_jpeg, limit_size, read_image
from phacobox.vision.vlm_prompts import VLM_IMAGE_PX

REVIEWED_DIRECTORY = "reviewed"
LABEL_DIRECTORIES = {True: "present", False: "absent"}
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png")
SYNTHETIC_PAIRS_PER_KIND, MAX_REVIEWED_PER_LABEL = 5, 30


@dataclass(frozen=True)
class QualificationExample:
    kind: str
    present: bool
    jpeg: bytes
    sam_scores: dict[str, float] = field(default_factory=dict)  # By SAM 2's identity.


def save_reviewed_example(
    case_directory: Path, kind: str, frame_s: float, jpeg: bytes, present: bool | None
) -> None:
    """Store the image with its case, so both are deleted together. `present=None` removes it."""
    if kind not in KINDS:
        raise InputError(f"{kind}: not one of {', '.join(KINDS)}")
    for answer, name in LABEL_DIRECTORIES.items():
        file = case_directory / REVIEWED_DIRECTORY / kind / name / f"{frame_s:.2f}.jpg"
        if answer is present and jpeg:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_file(file, jpeg)
        else:
            file.unlink(missing_ok=True)


def load_reviewed_examples(directory: Path) -> list[QualificationExample]:
    """Load the newest images in each KIND/present and KIND/absent below `directory`.

    To keep examples independent, each case and each image counts once per kind and label.
    """
    if not directory.is_dir():
        raise InputError(f"{directory}: no such directory")
    image_files = [x for x in directory.rglob("[!.]*") if x.suffix.lower() in IMAGE_SUFFIXES]
    image_files.sort(key=lambda file: -file.stat().st_mtime)
    examples: list[QualificationExample] = []
    for kind, (present, name) in product(KINDS, LABEL_DIRECTORIES.items()):
        by_source: dict[Path, Path] = {}
        for file in (x for x in image_files if x.parts[-3:-1] == (kind, name)):
            by_source.setdefault(_find_case_directory(file) or file, file)
        by_image: dict[bytes, QualificationExample] = {}
        for source, file in by_source.items():
            if len(by_image) < MAX_REVIEWED_PER_LABEL and not _is_simulated(source):
                jpeg, scores = _read_resized_jpeg(file), _read_sam_scores(source, kind, file.stem)
                by_image.setdefault(jpeg, QualificationExample(kind, present, jpeg, scores))
        examples += by_image.values()
    return examples


def _find_case_directory(file: Path) -> Path | None:
    return file.parents[3] if file.parts[-4:-3] == (REVIEWED_DIRECTORY,) else None


def _is_simulated(case_directory: Path) -> bool:
    return (file := case_directory / RESULT_FILE).exists() and read_result(file)["simulated"]


def _read_sam_scores(case_directory: Path, kind: str, file_stem: str) -> dict[str, float]:
    result = VerificationResult.load(case_directory / VERIFICATION_FILE) or VerificationResult()
    for flag in result.looks:
        if (flag.kind, f"{flag.frame_s:.2f}") == (kind, file_stem) and flag.sam_score is not None:
            return {result.sam_identity: flag.sam_score}
    return {}


@cache
def generate_synthetic_examples() -> list[QualificationExample]:
    """Render the same eyes with and without each sign, so that only the sign differs."""
    return [
        QualificationExample(kind, present, encode_jpeg(rgb))
        for kind in KINDS
        for pair in islice(_generate_image_pairs(kind), SYNTHETIC_PAIRS_PER_KIND)
        for present, rgb in zip((False, True), pair, strict=True)
    ]


def _generate_image_pairs(kind: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for seed in count(200):
        rng, scenario = np.random.default_rng(seed), Scenario(seed)
        _, start_s, end_s = next(x for x in scenario.steps if x[0] == "irrigation_aspiration")
        scene = scenario.get_scene(
            rng.uniform(start_s, end_s if kind == RUPTURE else scenario.duration_s)
        )
        eye = MaskedEye.from_rendered(EyeRenderer(seed, (VLM_IMAGE_PX, VLM_IMAGE_PX)).render(scene))
        if (drawn := draw_sign(eye, SignSpec(kind, 0.7, 1.0), rng)) is not None:
            yield eye.rgb, drawn


def _read_resized_jpeg(file: Path) -> bytes:
    rgb = read_image(file)
    size = limit_size((rgb.shape[1], rgb.shape[0]), VLM_IMAGE_PX)
    return encode_jpeg(resize_antialiased(rgb, size))

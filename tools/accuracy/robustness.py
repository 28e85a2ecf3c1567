"""Scores the `test` frames as they are, and recoloured, blurred and compressed.

The colours are synthetic: they do not measure accuracy on a real dark iris or white cataract.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np

from phacobox.simulator.signs import MaskedEye
from phacobox.vision.segmenter import Segmenter
from phacobox_models.augmentation.photometric import compress_image
from tools.accuracy.scoring import parse_data_directory, score_segmenter
from tools.flags.frames import load_reference_frames

EDGE_PX = 3.0  # A sharp edge would reveal the label.


def tint_region(eye: MaskedEye, part: str, colour: tuple[int, int, int]) -> np.ndarray:
    """Moves the part's mean to `colour` in CIELAB, keeping its texture and its glints."""
    region = eye.pupil if part == "lens" else eye.limbus & ~eye.pupil
    if not region.any():
        return eye.rgb
    lab = cv2.cvtColor(eye.rgb, cv2.COLOR_RGB2LAB).astype(np.float32)
    shift = cv2.cvtColor(np.array([[colour]], np.uint8), cv2.COLOR_RGB2LAB) - lab[region].mean(0)
    alpha = cv2.GaussianBlur(region.astype(np.float32), (0, 0), EDGE_PX)
    alpha *= ((255 - lab[..., 0]) / 60).clip(0, 1)
    moved = (lab + alpha[..., None] * shift).clip(0, 255).astype(np.uint8)
    return np.asarray(cv2.cvtColor(moved, cv2.COLOR_LAB2RGB))


def blur_image(eye: MaskedEye, sigma_px: float) -> np.ndarray:
    return cv2.GaussianBlur(eye.rgb, (0, 0), sigma_px)


PERTURBATIONS: dict[str, Callable[[MaskedEye], np.ndarray]] = {
    "None": lambda eye: eye.rgb,
    "Dark brown iris": partial(tint_region, part="iris", colour=(48, 30, 20)),
    "White lens": partial(tint_region, part="lens", colour=(205, 202, 190)),
    "Lens stained blue": partial(tint_region, part="lens", colour=(45, 70, 140)),
    "Blur, sigma 2 px": partial(blur_image, sigma_px=2),
    "Blur, sigma 5 px": partial(blur_image, sigma_px=5),
    "JPEG quality 30": lambda eye: compress_image(eye.rgb, 30),
    "JPEG quality 10": lambda eye: compress_image(eye.rgb, 10),
}


def main() -> None:
    data, segmenter = parse_data_directory(__doc__), Segmenter()
    frames = data / "frames" / "test"
    eyes = {frame.file.name: frame.load_eye() for frame in load_reference_frames(frames)}
    print("| Change | Box mAP50 | Mean IoU | Pupil | Limbus | Any instrument |\n|" + "---|" * 6)
    for title, perturb in PERTURBATIONS.items():
        with tempfile.TemporaryDirectory() as image_directory:
            for name, eye in eyes.items():  # Lossless, under the labelled file names.
                cv2.imencode(".bmp", perturb(eye)[..., ::-1])[1].tofile(
                    Path(image_directory) / name
                )
            report = score_segmenter(data, frames, segmenter, Path(image_directory))
        anatomy = [report["classes"][name]["iou"] for name in ("pupil", "limbus")]
        figures = [report["map50"], report["miou"], *anatomy, report["any_instrument_iou"]]
        print(f"| {title} | {' | '.join(f'{x:.3f}' for x in figures)} |", flush=True)


if __name__ == "__main__":
    main()

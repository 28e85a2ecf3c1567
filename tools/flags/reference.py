"""Stock SAM 2.1 tiny, in transformers: what the ONNX graphs are compared with."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import cv2
import numpy as np
import torch
from huggingface_hub import snapshot_download
from transformers import Sam2VideoInferenceSession

from phacobox.vision.sam import INSIDE, OUTSIDE, SamPrompt
from phacobox_models import pinned_models
from phacobox_models.sam_graphs import load_reference_model, normalise_image


def track_with_reference(
    images: Iterable[np.ndarray], clicks: list[SamPrompt], side_px: int
) -> Iterator[np.ndarray]:
    """For each square picture, the mask logits of the objects clicked on in the first."""
    pin = pinned_models.SAM["tiny"]
    files = snapshot_download(pin.repository, revision=pin.revision, allow_patterns=[*pin.sha256])
    model = load_reference_model(Path(files), side_px)
    session = Sam2VideoInferenceSession(None, side_px, side_px, dtype=torch.float32)
    for index, rgb in enumerate(images):
        for number, prompt in enumerate(clicks if index == 0 else []):
            points = torch.tensor([[[*prompt.inside, *prompt.outside]]]) * side_px / len(rgb)
            labels = torch.tensor(
                [[[INSIDE] * len(prompt.inside) + [OUTSIDE] * len(prompt.outside)]]
            )
            inputs = {"point_coords": points, "point_labels": labels}
            session.add_point_inputs(session.obj_id_to_idx(number), 0, inputs)
            session.obj_with_new_inputs.append(number)
        frame = normalise_image(torch.from_numpy(cv2.resize(rgb, (side_px, side_px))))
        yield model(session, frame=frame).pred_masks[:, 0].numpy()

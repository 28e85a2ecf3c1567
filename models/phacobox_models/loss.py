"""YOLACT's losses, and those for the tip, the lens state and quantisation.

Tensors are indexed (image, slot, ...), with slots as in `batches`.
"""

import torch
from torch import Tensor
from torch.nn import functional

from phacobox.constants import ANATOMY, CLASSES, INSTRUMENTS, LIMBUS, PUPIL
from phacobox.vision import yolact
from phacobox_models.dataset import IGNORED
from phacobox_models.network import NetworkOutputs

MASK_STRIDE, SEMANTIC_STRIDE = 2, 8
INSTRUMENT_COVER, ANATOMY_COVER = 0.1, 0.6  # The fraction of a cell from which it predicts a mask.
TIP_SIGMA_CELLS, TIP_WINDOW_CELLS = 0.8, 12
TARGET_KURTOSIS = 5.0
OUTSIDE_BOX_WEIGHT = 0.25  # Inference crops each mask to its box.
FIRST = len(ANATOMY)  # The first instrument slot, and the first instrument class.


class Targets:
    """What the network should output for a batch."""

    def __init__(self, batch: dict[str, Tensor]) -> None:
        labels, slots = batch["labels"][:, None], batch["slots"]
        self.tips, self.lens_state = batch["tips"], batch["lens_state"]
        self.is_instrument = torch.arange(slots.shape[1], device=slots.device) >= FIRST
        self.classes = _get_classes(slots)
        masks = labels == slots[..., None, None].short()
        masks[:, LIMBUS] |= masks[:, PUPIL]
        (left, right), (top, bottom) = _find_span(masks.any(dim=2)), _find_span(masks.any(dim=3))
        self.boxes = torch.stack([left, top, right, bottom], dim=2)
        self.masks = functional.avg_pool2d(masks.float(), MASK_STRIDE)
        self.is_scored = functional.avg_pool2d((labels != IGNORED).float(), MASK_STRIDE)
        centres = slice(SEMANTIC_STRIDE // 2, None, SEMANTIC_STRIDE)
        self.semantic = labels[:, 0, centres, centres].long()

        cell_size = yolact.CELL_STRIDE // MASK_STRIDE
        cover = functional.avg_pool2d(self.masks, cell_size).flatten(2)
        threshold = torch.full_like(cover[..., :1], INSTRUMENT_COVER)
        threshold[:, :FIRST] = ANATOMY_COVER
        voters = (cover > 0) & (cover >= torch.minimum(threshold, cover.amax(2, keepdim=True)))
        voters[:, FIRST:] &= cover[:, FIRST:] >= cover[:, FIRST:].amax(1, keepdim=True)
        self.exists = voters.any(dim=2)
        self.vote_weights = voters / voters.sum(dim=2, keepdim=True).clamp(min=1)
        self.presence, touched = (
            torch.cat([cells[:, :FIRST], cells[:, FIRST:].any(dim=1, keepdim=True)], dim=1)
            for cells in (voters, cover > 0)
        )
        touched[:, FIRST] |= functional.avg_pool2d(self.is_scored, cell_size).flatten(1) < 0.999
        self.is_negative = ~touched


def compute_losses(
    outputs: NetworkOutputs, targets: Targets, known_classes: Tensor
) -> dict[str, Tensor]:
    """`known_classes` is false for classes that the frames lack; they get no gradient."""
    prototypes, cells = outputs.prototypes.float(), outputs.cells.float().flatten(2).mT
    anchors = cells[..., : yolact.ANCHORS * yolact.ANCHOR_CHANNELS].unflatten(
        2, (yolact.ANCHORS, -1)
    )
    anchors = anchors.transpose(1, 2)
    slot_count = len(targets.is_instrument)
    votes = torch.cat(
        [anchors[:, :FIRST], anchors[:, FIRST:].expand(-1, slot_count - FIRST, -1, -1)], 1
    )
    instrument_cells = cells[..., FIRST * yolact.ANCHOR_CHANNELS :]

    # Random vote weights teach single cells, as well as their mean, to give the right mask.
    spread = 0.5 + 5.5 * (torch.rand_like(targets.vote_weights[..., :1]) < 0.4)
    weights = targets.vote_weights * torch.exp(spread * torch.randn_like(targets.vote_weights))
    weights = functional.normalize(weights, p=1, dim=2)
    coefficients = (weights[..., None] * votes[..., yolact.MASK]).sum(dim=2)
    masks = _mix(coefficients[..., :-1], prototypes) + coefficients[..., -1, None, None]
    tip_maps = _mix(weights[:, FIRST:] @ instrument_cells[..., yolact.TIP], prototypes)
    mask_losses = _compute_mask_loss(masks, targets) * (1 + targets.is_instrument)
    terms = {
        **_compute_presence_losses(anchors[..., yolact.PRESENCE], targets),
        "semantic": _compute_semantic_loss(outputs.semantic.float(), targets, known_classes),
        "box": 0.5 * _compute_box_loss(votes[..., yolact.BOX], outputs.cells.shape[3], targets),
        "mask": 3 * _average(mask_losses, targets.exists),
        "class": 0.6
        * _compute_class_loss(instrument_cells[..., yolact.KIND], targets, known_classes[FIRST:]),
        "tip": 0.25 * _compute_tip_loss(tip_maps, targets),
    }
    if cells.shape[2] == yolact.CELL_CHANNELS:
        terms["lens"] = 0.8 * _compute_lens_loss(cells[..., yolact.LENS_STATE], targets)
    return terms


def compute_tip_consistency_loss(
    outputs: NetworkOutputs, copies: NetworkOutputs, shifts: Tensor, targets: Targets
) -> Tensor:
    """The tip must move with the image: `copies` are the first images, moved by `shifts` pixels."""
    count, positions = len(shifts), []
    x, y = _get_tip_offsets(targets.tips[:count], outputs.prototypes)
    for prototypes, cells, *_ in (outputs, copies):
        cells = cells[:count, FIRST * yolact.ANCHOR_CHANNELS :][:, yolact.TIP].float().flatten(2).mT
        logits = _mix(targets.vote_weights[:count, FIRST:] @ cells, prototypes[:count].float())
        logits = logits.masked_fill(x**2 + y**2 > TIP_WINDOW_CELLS**2, -1e4)
        probabilities = logits.flatten(2).softmax(dim=2).view_as(logits)
        positions.append(
            torch.stack([(probabilities * axis).sum(dim=(2, 3)) for axis in (x, y)], 2)
        )
    errors_px = (positions[1] - positions[0]) * yolact.PROTOTYPE_STRIDE - shifts[:, None]
    distances = (errors_px.square().sum(dim=2) + 0.01).sqrt()
    return 0.4 * _average(distances.log1p(), _has_tip(targets)[:count])


def compute_kurtosis_loss(outputs: NetworkOutputs) -> Tensor:
    """Penalise outliers in the activations, which would leave few int8 levels for the rest."""
    squares = [values.float().square() for values in outputs.residuals]
    kurtosis = torch.stack([square.square().mean() / square.mean() ** 2 for square in squares])
    return 0.1 * (kurtosis / TARGET_KURTOSIS).log().clamp(min=0).mean()


def _compute_presence_losses(logits: Tensor, targets: Targets) -> dict[str, Tensor]:
    errors = functional.softplus(-logits) * targets.presence
    false_positives = functional.softplus(logits) * targets.is_negative
    positive_counts = targets.presence.sum(dim=(0, 2)).clamp(min=10 * len(logits))
    return {
        "presence": 2 * ((errors + false_positives).sum(dim=(0, 2)) / positive_counts).mean(),
        # Hard-negative mining: these few cells are enough for a false detection.
        "negatives": 0.3 * false_positives[:, FIRST].topk(yolact.TOP_CELL_COUNT).values.mean(),
    }


def _compute_semantic_loss(logits: Tensor, targets: Targets, known_classes: Tensor) -> Tensor:
    classes = _get_classes(targets.semantic).clamp(max=len(CLASSES))  # The last is background.
    known = functional.pad(known_classes, (0, 1), value=True)
    weights = (1 + 2 * ((classes >= FIRST) & (classes < len(CLASSES)))) * known[classes]
    errors = _compute_cross_entropy(logits.permute(0, 2, 3, 1), classes, known, 0)
    return _average(errors, weights * (targets.semantic != IGNORED))


def _compute_box_loss(distances: Tensor, column_count: int, targets: Targets) -> Tensor:
    """Generalised IoU plus L1. `distances` go from each cell's centre to the box's sides."""
    index = torch.arange(distances.shape[2], device=distances.device)
    centres = (
        torch.stack([index % column_count, index // column_count], 1) + 0.5
    ) * yolact.CELL_STRIDE
    boxes = targets.boxes[:, :, None]
    expected = (
        torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], 3) / yolact.BOX_UNIT_PX
    )

    def compute_area(sides: Tensor) -> Tensor:
        return (sides[..., 0] + sides[..., 2]).relu() * (sides[..., 1] + sides[..., 3]).relu()

    intersection = compute_area(torch.minimum(distances, expected))
    union = compute_area(distances) + compute_area(expected) - intersection + 1e-4
    hull = compute_area(torch.maximum(distances, expected)) + 1e-4
    errors = 2 - intersection / union - union / hull + (distances - expected).abs().mean(dim=3)
    return _average(errors, targets.vote_weights)


def _compute_class_loss(logits: Tensor, targets: Targets, known: Tensor) -> Tensor:
    """Each cell predicts the class, and so does their mean, which inference uses."""
    classes, weights = (
        (targets.classes[:, FIRST:] - FIRST).clamp(min=0),
        targets.vote_weights[:, FIRST:],
    )
    per_cell = _compute_cross_entropy(logits[:, None], classes[..., None], known, 0.03)
    errors = (per_cell * weights).sum(dim=2) + _compute_cross_entropy(
        weights @ logits, classes, known, 0.03
    )
    return _average(errors, targets.exists[:, FIRST:] & known[classes])


def _compute_lens_loss(logits: Tensor, targets: Targets) -> Tensor:
    states, weights = targets.lens_state[:, None], targets.vote_weights[:, PUPIL, None]
    every_state = torch.ones_like(logits[0, 0], dtype=torch.bool)
    errors = _compute_cross_entropy(weights @ logits, states, every_state, 0.05)
    errors = errors + (
        _compute_cross_entropy(logits, states, every_state, 0.05) * weights[:, 0]
    ).sum(1, True)
    is_scored = (states >= 0) & targets.exists[:, PUPIL, None]
    return _average(errors / 2, is_scored * (1 + (states > 0)))  # Most frames show a cataract.


def _compute_mask_loss(logits: Tensor, targets: Targets) -> Tensor:
    """Dice plus cross-entropy per slot, after the upsampling that inference applies."""
    logits = functional.interpolate(logits, targets.masks.shape[2:], mode="bilinear")
    left, top, right, bottom = (targets.boxes[..., None] / MASK_STRIDE).unbind(2)
    y, x = (torch.arange(side, device=logits.device) for side in logits.shape[2:])
    margin = 3 * yolact.BOX_MARGIN_PX / MASK_STRIDE
    near_x, near_y = (
        (x >= left - margin) & (x < right + margin),
        (y >= top - margin) & (y < bottom + margin),
    )
    weights = (near_y[..., None] & near_x[:, :, None]).float().clamp(
        min=OUTSIDE_BOX_WEIGHT
    ) * targets.is_scored
    errors = functional.binary_cross_entropy_with_logits(
        logits, targets.masks, weights, reduction="none"
    )
    predicted, area = logits.sigmoid() * weights, targets.masks.sum(dim=(2, 3))
    overlap = (predicted * targets.masks).sum(dim=(2, 3))
    dice = 1 - (2 * overlap + 1) / (predicted.sum(dim=(2, 3)) + area + 1)
    return dice + errors.sum(dim=(2, 3)) / (3 * area + 1500)


def _compute_tip_loss(logits: Tensor, targets: Targets) -> Tensor:
    x, y = _get_tip_offsets(targets.tips, logits)
    squared, log_probabilities = (x**2 + y**2).flatten(2), logits.flatten(2).log_softmax(dim=2)
    expected = (-squared / (2 * TIP_SIGMA_CELLS**2)).clamp(min=-30).softmax(dim=2)
    # Cross-entropy alone would penalise a near miss as much as the wrong end of the instrument.
    distances = log_probabilities.exp() * squared.sqrt().clamp(max=TIP_WINDOW_CELLS)
    return _average((0.3 * distances - expected * log_probabilities).sum(dim=2), _has_tip(targets))


def _get_tip_offsets(tips: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The x and y of each cell of `grid` relative to `tips`, in prototype cells."""
    tip_x, tip_y = ((tips[..., None, None] + 0.5) / yolact.PROTOTYPE_STRIDE - 0.5).unbind(2)
    y, x = (torch.arange(side, device=grid.device) for side in grid.shape[2:])
    return x - tip_x, y[:, None] - tip_y


def _has_tip(targets: Targets) -> Tensor:
    return (targets.tips[..., 0] >= 0) & targets.exists[:, FIRST:]


def _compute_cross_entropy(
    logits: Tensor, classes: Tensor, known: Tensor, smoothing: float
) -> Tensor:
    """Over the last axis of `logits`, among the `known` classes only."""
    is_class = classes[..., None] == torch.arange(len(known), device=known.device)
    expected = (is_class * (1 - smoothing) + smoothing / len(known)) * known
    return -(expected * logits.masked_fill(~known, -30.0).log_softmax(dim=-1)).sum(dim=-1)


def _get_classes(labels: Tensor) -> Tensor:
    is_duplicate = (labels >= len(CLASSES)) & (labels < IGNORED)
    return labels - len(INSTRUMENTS) * is_duplicate


def _find_span(is_set: Tensor) -> tuple[Tensor, Tensor]:
    flags = is_set.float()
    return flags.argmax(dim=2).float(), flags.shape[2] - flags.flip(2).argmax(dim=2).float()


def _mix(coefficients: Tensor, prototypes: Tensor) -> Tensor:
    return (coefficients @ prototypes.flatten(2)).unflatten(2, prototypes.shape[2:])


def _average(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights).sum() / weights.sum().clamp(min=1)

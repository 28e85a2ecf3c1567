"""Predicts IOL position. Results are in each eye's own, unmirrored coordinates."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from phacobox.iol import prediction_regions as regions
from phacobox.iol.biometry import Biometry
from phacobox.iol.eye_batch import EyeBatch, from_polar, to_polar
from phacobox.iol.model import TARGETS, IolModel, TargetModel
from phacobox.iol.published_model import PUBLISHED_MODEL, TYPICAL_TILT_AXIS_DEG
from phacobox.iol.quantities import CORE_QUANTITIES, EXCLUSIONS, QUANTITIES

AXIS_TOLERANCE_DEG = 60
MIN_TILT_FOR_AXIS_DEG = 1.5  # the axis of a smaller tilt is mostly noise


@dataclass(frozen=True)
class BatchPrediction:
    figures: dict[str, dict[str, np.ndarray]]  # by target and name, with a value for each eye
    cautions: list[list[str]]


def predict_batch(eyes: EyeBatch, model: IolModel) -> BatchPrediction:
    figures = {name: _predict_target(eyes, part, name) for name, part in model.parts.items()}
    return BatchPrediction(figures, _collect_cautions(eyes, model))


def _predict_target(eyes: EyeBatch, part: TargetModel, target: str) -> dict[str, np.ndarray]:
    centres, covariance, limit = part.regression(eyes), part.error_covariance, TARGETS[target].limit
    if limit is None:
        depth, margin = centres[:, 0], regions.compute_half_width_95(covariance)
        return {"depth": depth, "low": depth - margin, "high": depth + margin}
    vectors = eyes.mirror_left_eyes(centres)
    magnitude, axis = to_polar(vectors)
    region = regions.compute_ellipse_95(covariance)
    ones = np.ones(len(eyes))
    return {
        "x": vectors[:, 0],
        "y": vectors[:, 1],
        "magnitude": magnitude,
        "axis_deg": axis,
        "region_major": region.major * ones,
        "region_minor": region.minor * ones,
        "region_axis_deg": np.where(eyes.is_left, -region.axis_deg % 180, region.axis_deg),
        "chance": regions.compute_exceedance(limit, centres, covariance),
        "average_chance": regions.compute_exceedance(limit, part.average[None], covariance) * ones,
    }


def _collect_cautions(eyes: EyeBatch, model: IolModel) -> list[list[str]]:
    checks: dict[str, np.ndarray] = {}
    for name, title in EXCLUSIONS.items():
        if name in eyes.values:
            caution = f"Eyes with {title} were excluded from the study, so this may not apply."
            checks[caution] = eyes.values[name] == 1
    for name in model.required_quantities:
        if name in model.typical_ranges:
            quantity, (low, high) = QUANTITIES[name], model.typical_ranges[name]
            limits = quantity.format_range(low, high)
            caution = f"The {quantity.title} is outside the usual range, {limits}."
            checks[caution] = (eyes.values[name] < low) | (eyes.values[name] > high)
    tilt, axis = to_polar(eyes.to_right_eye_matrix(["tilt_x_deg", "tilt_y_deg"]))
    is_typical, is_swapped = (
        abs((axis - typical + 180) % 360 - 180) <= AXIS_TOLERANCE_DEG
        for typical in (TYPICAL_TILT_AXIS_DEG, 180 - TYPICAL_TILT_AXIS_DEG)
    )
    tilted = tilt >= MIN_TILT_FOR_AXIS_DEG
    checks["The tilt axis is typical of the other eye: are the sides swapped?"] = (
        tilted & is_swapped
    )
    checks["The tilt axis is outside the usual range."] = tilted & ~is_typical & ~is_swapped
    cautions: list[list[str]] = [[] for _ in range(len(eyes))]
    for caution, applies in checks.items():
        for index in np.flatnonzero(applies).tolist():
            cautions[index].append(caution)
    return cautions


def predict_eye(biometry: Biometry, model: IolModel = PUBLISHED_MODEL) -> dict[str, Any] | None:
    """Return `lens` of result.json, or None if an input of the published model is missing."""
    missing = [name for name in model.required_quantities if name not in biometry.values]
    if set(missing) & set(CORE_QUANTITIES):
        return None
    notes = []
    if missing:  # attached before the clinic changed its model
        titles = " and ".join(QUANTITIES[name].title for name in missing)
        notes = [f"The clinic’s model needs the {titles}, so the published model was used."]
        model = PUBLISHED_MODEL
    eyes = biometry.to_batch()
    prediction = predict_batch(eyes, model)
    lens: dict[str, Any] = {
        "eye": biometry.eye,
        "model": {"name": model.name, "eyes": model.eye_count, "simulated": model.simulated},
        "regions_from_study": model is PUBLISHED_MODEL,
        "inputs": [
            {"name": name, "title": quantity.title, "unit": quantity.unit, "value": value}
            for name, quantity in QUANTITIES.items()
            if (value := biometry.values.get(name)) is not None
        ],
        "cautions": [*prediction.cautions[0], *notes],
    }
    for name, target in TARGETS.items():
        lens[name] = {key: round(x.item(), 4) for key, x in prediction.figures[name].items()}
        lens[name]["method"] = model.parts[name].method
        if target.limit is not None:
            measured = eyes.values[f"{name}_{target.suffix}"], eyes.values[f"{name}_axis_deg"]
            average = eyes.mirror_left_eyes(model.parts[name].average[None])
            lens[name] |= {
                "limit": target.limit,
                "natural": from_polar(*measured)[0].round(4).tolist(),
                "average": average[0].round(4).tolist(),
            }
    return lens

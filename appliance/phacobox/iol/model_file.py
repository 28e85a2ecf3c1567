"""The JSON format of a fitted model, and its validation."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from phacobox.errors import InputError
from phacobox.iol.eye_batch import PREDICTORS
from phacobox.iol.model import METHODS, TARGETS, IolModel, PredictionTarget, Regression, TargetModel
from phacobox.iol.quantities import QUANTITIES
from phacobox.util.formats import FORMAT_VERSION, check_format_version

KIND = "phacobox-iol-model"
MAX_MODEL_BYTES = 1_000_000
MAX_NAME_LENGTH = 100
MAX_LAYERS, MAX_UNITS = 4, 64
MAX_MAGNITUDE = 1e6
MIN_VARIANCE = 1e-6


def serialise_model(model: IolModel) -> str:
    parts = {
        name: {
            "method": part.method,
            "inputs": part.regression.inputs,
            "layers": [
                {"weights": weights.tolist(), "bias": bias.tolist()}
                for weights, bias in part.regression.layers
            ],
            "error_covariance": part.error_covariance.tolist(),
            "average": part.average.tolist(),
        }
        for name, part in model.parts.items()
    }
    data = {"kind": KIND, "format": FORMAT_VERSION, "name": model.name, "eyes": model.eye_count}
    data |= {"simulated": model.simulated, "usual": model.typical_ranges, "parts": parts}
    return json.dumps(data, indent=1, allow_nan=False) + "\n"


def load_model(file: Path) -> IolModel:
    with file.open("rb") as stream:
        return parse_model(stream.read(MAX_MODEL_BYTES + 1), str(file))


def parse_model(content: bytes, name: str) -> IolModel:
    """Like `load_model`, for an upload. `name` identifies it in errors."""
    if len(content) > MAX_MODEL_BYTES:
        raise InputError(f"{name}: over the limit of {MAX_MODEL_BYTES // 10**6} MB for a model")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError):
        data = None
    if not isinstance(data, dict) or data.get("kind") != KIND:
        raise InputError(f"{name}: not a model file from `phacobox iol fit`")
    try:
        check_format_version(data["format"], name)
        return _build_model(data)
    except KeyError as error:
        raise InputError(f"{name}: the model is damaged: {error} is missing") from None
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name}: the model is damaged: {error}") from None


def _build_model(data: dict[str, Any]) -> IolModel:
    name = data["name"]
    if not isinstance(name, str) or len(name) > MAX_NAME_LENGTH or not name.isprintable():
        raise ValueError(f"its name must be plain text of up to {MAX_NAME_LENGTH} characters")
    typical_ranges = {
        quantity: tuple(_parse_array(data["usual"][quantity], (2,)).tolist())
        for quantity in QUANTITIES
        if quantity in data["usual"]
    }
    parts = {key: _build_target(data["parts"][key], target) for key, target in TARGETS.items()}
    return IolModel(name, int(data["eyes"]), parts, typical_ranges, bool(data["simulated"]))


def _build_target(data: dict[str, Any], target: PredictionTarget) -> TargetModel:
    inputs = tuple(data["inputs"])
    if data["method"] not in METHODS or len({*inputs} & {*PREDICTORS}) != len(inputs):
        raise ValueError("it has an unknown method or input")
    layers, width = [], len(inputs)
    for layer in data["layers"]:
        units = len(layer["bias"])
        weights = _parse_array(layer["weights"], (width, units))
        layers.append((weights, _parse_array(layer["bias"], (units,))))
        width = units
        if len(layers) > MAX_LAYERS or units > MAX_UNITS:
            raise ValueError(f"it is larger than {MAX_LAYERS} layers of {MAX_UNITS} units")
    if not layers or width != target.dimensions:
        raise ValueError(f"its layers do not give the {target.title.lower()}")
    covariance = _parse_array(data["error_covariance"], (width, width))
    min_variance = np.linalg.eigvalsh(covariance)[0]
    if not np.allclose(covariance, covariance.T) or min_variance < MIN_VARIANCE:
        raise ValueError("an error covariance is not symmetric positive definite")
    average = _parse_array(data["average"], (0 if target.limit is None else width,))
    return TargetModel(data["method"], Regression(inputs, tuple(layers)), covariance, average)


def _parse_array(nested: Any, shape: tuple[int, ...]) -> np.ndarray:
    numbers = np.array(nested, float)
    if numbers.size == 0 and 0 in shape:  # a constant model has no weights
        return np.zeros(shape)
    if numbers.shape != shape or not (abs(numbers) <= MAX_MAGNITUDE).all():
        raise ValueError(f"expected an array of shape {shape}, within ±{MAX_MAGNITUDE:g}")
    return numbers

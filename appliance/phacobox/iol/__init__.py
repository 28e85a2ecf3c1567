"""IOL position: biometry, prediction, and refitting on a clinic's data."""

from phacobox.iol.biometry import Biometry
from phacobox.iol.form import get_form_fields, validate_form
from phacobox.iol.model import IolModel
from phacobox.iol.model_file import MAX_MODEL_BYTES, load_model, parse_model
from phacobox.iol.prediction import predict_eye
from phacobox.iol.published_model import PUBLISHED_MODEL

__all__ = [
    "MAX_MODEL_BYTES",
    "PUBLISHED_MODEL",
    "Biometry",
    "IolModel",
    "get_form_fields",
    "load_model",
    "parse_model",
    "predict_eye",
    "validate_form",
]

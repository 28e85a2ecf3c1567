"""The clinic's IOL position model, and the prediction stored with a case."""

from pathlib import Path

from phacobox.errors import InputError
from phacobox.iol.biometry import Biometry
from phacobox.iol.model import IolModel
from phacobox.iol.model_file import load_model, serialise_model
from phacobox.iol.prediction import predict_eye
from phacobox.iol.published_model import PUBLISHED_MODEL
from phacobox.storage.annotations import CaseAnnotations
from phacobox.util.files import write_file

LENS_MODEL_FILE = "lens-model.json"


def load_site_lens_model(site_directory: Path) -> IolModel:
    file = site_directory / LENS_MODEL_FILE
    return load_model(file) if file.exists() else PUBLISHED_MODEL


def save_site_lens_model(site_directory: Path, model: IolModel) -> None:
    if model is PUBLISHED_MODEL:
        (site_directory / LENS_MODEL_FILE).unlink(missing_ok=True)
    else:
        write_file(site_directory / LENS_MODEL_FILE, serialise_model(model))


def attach_biometry_to_case(
    annotations: CaseAnnotations, biometry: Biometry | None, model: IolModel
) -> None:
    """Store `biometry` and its prediction, which a later change of model does not alter."""
    if biometry and annotations.eye and biometry.eye != annotations.eye:
        sides = {"OD": "right eye", "OS": "left eye"}
        case_side, other_side = sides[annotations.eye], sides[biometry.eye]
        raise InputError(f"this case is of the {case_side}, and this biometry of the {other_side}")
    if annotations.biometry and Biometry.from_json(annotations.biometry).w2w_mm:
        annotations.limbus_mm = None
    annotations.biometry = annotations.lens = None
    if biometry:
        annotations.biometry, annotations.lens = biometry.to_json(), predict_eye(biometry, model)
        annotations.limbus_mm = biometry.w2w_mm or annotations.limbus_mm
        annotations.eye = "OS" if biometry.eye == "OS" else "OD"

"""IOL position prediction, a case's biometry, and the choice of IOL model."""

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from phacobox.admin.lens_model import (
    attach_biometry_to_case,
    load_site_lens_model,
    save_site_lens_model,
)
from phacobox.errors import InputError
from phacobox.iol.biometry import Biometry
from phacobox.iol.columns import BiometrySources
from phacobox.iol.form import get_form_fields, validate_form
from phacobox.iol.model import IolModel
from phacobox.iol.model_file import MAX_MODEL_BYTES, parse_model
from phacobox.iol.prediction import predict_eye
from phacobox.iol.published_model import PUBLISHED_MODEL
from phacobox.iol.table_reader import BiometryTable, read_eye_biometry
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.case_access import AuthorisedCase, Permission
from phacobox.web.auth.policy import CLINICIANS, MAX_FORM_BYTES, TEACHERS, allow_roles
from phacobox.web.case_editing import edit_annotations, refresh_and_redirect
from phacobox.web.context import context, log_action
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision
from phacobox.web.template_filters import format_sentence

blueprint = Blueprint("lens", __name__)
MAX_TABLE_BYTES, MAX_TABLE_EYES = 10**7, 40


@blueprint.route("/lens", methods=["GET", "POST"])
@allow_roles(CLINICIANS, max_bytes=MAX_TABLE_BYTES)
def predict_position() -> ResponseReturnValue:
    """Uses POST to keep measurements out of the browser's history. Stores nothing."""
    model = _load_model()
    errors: dict[str, str] = {}
    eyes: list[tuple[str, Biometry | str]] = []
    if "table" in request.files:
        try:
            eyes = _read_table_eyes(model)
        except InputError as error:
            errors["table"] = str(error)
    elif request.form:
        biometry, errors = validate_form(request.form, model)
        eyes = [("", biometry)] if biometry else []
    unused = {"w2w_mm"}.difference(model.required_quantities)
    page = render_template(
        "lens.html",
        model=model,
        lens_fields=[field for field in get_form_fields(model) if field.name not in unused],
        values=request.form,
        errors=errors,
        predictions=[
            (title, x if isinstance(x, str) else predict_eye(x, model)) for title, x in eyes
        ],
    )
    return page, 400 if errors else 200


@blueprint.post("/cases/<case_id>/biometry")
@allow_roles(CLINICIANS, case=Permission.EDIT, max_bytes=MAX_TABLE_BYTES)
@check_revision(states.describe_biometry)
def attach_biometry(case: AuthorisedCase) -> ResponseReturnValue:
    model = _load_model()
    biometry = _read_case_eye(case, model) if forms.has_upload("table") else _parse_form(model)
    with edit_annotations(case) as annotations:
        attach_biometry_to_case(annotations, biometry, model)
    log_action("attached biometry", case.id)
    return refresh_and_redirect(case, "Biometry attached.")


@blueprint.post("/cases/<case_id>/biometry/remove")
@allow_roles(CLINICIANS, case=Permission.EDIT, max_bytes=MAX_TABLE_BYTES)
@check_revision(states.describe_biometry)
def remove_biometry(case: AuthorisedCase) -> ResponseReturnValue:
    with edit_annotations(case) as annotations:
        attach_biometry_to_case(annotations, None, PUBLISHED_MODEL)
    log_action("removed the biometry", case.id)
    return refresh_and_redirect(case, "Biometry removed.")


@blueprint.post("/settings/lens-model")
@allow_roles(TEACHERS, max_bytes=MAX_MODEL_BYTES + MAX_FORM_BYTES)
@check_revision(lambda: states.describe_lens_model(_load_model()))
def upload_model() -> ResponseReturnValue:
    return _select_model(parse_model(*forms.read_upload("model")))


@blueprint.post("/settings/lens-model/remove")
@allow_roles(TEACHERS, max_bytes=MAX_MODEL_BYTES + MAX_FORM_BYTES)
@check_revision(lambda: states.describe_lens_model(_load_model()))
def reset_model() -> ResponseReturnValue:
    return _select_model(PUBLISHED_MODEL)


def _select_model(model: IolModel) -> ResponseReturnValue:
    save_site_lens_model(context.store.site_directory, model)
    log_action("chose the IOL model", detail=model.name)
    return redirect_to("models.show_settings", "Only new predictions use this model.")


def _parse_form(model: IolModel) -> Biometry:
    biometry, errors = validate_form(request.form, model, for_case=True)
    if not biometry:
        titles = {field.name: field.title for field in get_form_fields(model)}
        messages = (format_sentence(f"{titles[name]}: {error}") for name, error in errors.items())
        raise InputError(" ".join(messages))
    return biometry


def _read_case_eye(case: AuthorisedCase, model: IolModel) -> Biometry:
    """Return the uploaded table's row for the case's patient reference and eye."""
    uploads, annotations = forms.get_uploads("table"), case.annotations
    eye = annotations.eye or forms.get_text("eye")
    with forms.name_uploads_in_errors(uploads):
        return read_eye_biometry(uploads[0][0], model, annotations.patient, eye, for_case=True)


def _read_table_eyes(model: IolModel) -> list[tuple[str, Biometry | str]]:
    """Return a title for each selected row of the uploaded table, with its biometry or error."""
    uploads, patient = forms.get_uploads("table"), forms.get_text("patient").casefold()
    path, file_name = uploads[0]
    with forms.name_uploads_in_errors(uploads):
        data = BiometryTable(BiometrySources(path), model.required_quantities)
    labels = data.get_patient_labels() if data.patients else [""] * len(data.sides)
    indices = [index for index, label in enumerate(labels) if patient in ("", label.casefold())]
    if not indices:
        raise InputError(f"“{file_name}”: no row has this patient ID")
    if len(indices) > MAX_TABLE_EYES:
        raise InputError(f"“{file_name}” has over {MAX_TABLE_EYES} eyes; enter a patient ID")
    eyes: list[tuple[str, Biometry | str]] = []
    for index in indices:
        title = f"Row {data.table.rows[index].line}" + f", patient {labels[index]}" * bool(
            labels[index]
        )
        errors = "; ".join(map(str, data.row_errors.get(index, []))).replace(str(path), file_name)
        eyes.append((title, errors or data.get_biometry(index)))
    return eyes


def _load_model() -> IolModel:
    return load_site_lens_model(context.store.site_directory)

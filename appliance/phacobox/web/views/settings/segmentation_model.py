"""Choosing the segmentation model, and reanalysing old cases with it."""

from contextlib import suppress

from flask import Blueprint, render_template, request
from flask.typing import ResponseReturnValue

from phacobox.admin.model_registry import (
    MODEL_FILES,
    ModelRegistry,
    RegisteredModel,
    validate_model,
)
from phacobox.cases import editing
from phacobox.errors import InputError
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.policy import ADMINISTRATORS, TEACHERS, allow_roles
from phacobox.web.context import context, log_action, update_config
from phacobox.web.queries import count_cases_by_model, list_outdated_cases
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision
from phacobox.web.template_filters import format_count
from phacobox.web.views.settings.adaptation import describe_adaptation

blueprint = Blueprint("segmentation_model", __name__, url_prefix="/settings/tracking-model")
MAX_UPLOAD_BYTES = 500 * 10**6
MAX_REANALYSIS_COUNT = 500
STALE_PAGE_MESSAGE = "the models have changed since the page was loaded; reload it"
_check_model_revision = check_revision(lambda: states.describe_active_model(_get_active_model()))


@blueprint.get("")
@allow_roles(ADMINISTRATORS)
def list_models() -> str:
    active = _get_active_model()
    statuses = "ready", "analysing", "without_video"
    return render_template(
        "settings/segmentation_model.html",
        active=active,
        adaptation=describe_adaptation(),
        models=_get_registry().list_models(active.directory),
        previous=_get_registry().find_previous_model(active.directory),
        cases=count_cases_by_model(),
        outdated={status: len(list_outdated_cases(active.identity, status)) for status in statuses},
        max_reanalysis_count=MAX_REANALYSIS_COUNT,
        max_bytes=MAX_UPLOAD_BYTES,
    )


@blueprint.post("/add")
@allow_roles(ADMINISTRATORS, max_bytes=MAX_UPLOAD_BYTES)
def add_model() -> ResponseReturnValue:
    files = {name: path for path, name in forms.get_uploads("files") if name in MODEL_FILES}
    backend = context.config.segmentation.backend
    model = _get_registry().add_model(forms.get_text("name"), files, backend)
    log_action("added a segmentation model", detail=f"{model.title}, {model.identity}")
    return redirect_to(".list_models", "Added. Read its card, then activate it.")


@blueprint.post("/activate")
@allow_roles(ADMINISTRATORS)
@_check_model_revision
def activate_model() -> ResponseReturnValue:
    return _switch_model(_get_selected_model(), is_rollback=False)


@blueprint.post("/roll-back")
@allow_roles(ADMINISTRATORS)
@_check_model_revision
def roll_back_model() -> ResponseReturnValue:
    previous = _get_registry().find_previous_model(_get_active_model().directory)
    if not previous or previous.identity != forms.get_text("identity"):
        raise InputError(STALE_PAGE_MESSAGE)
    return _switch_model(previous, is_rollback=True)


@blueprint.post("/remove")
@allow_roles(ADMINISTRATORS)
def remove_model() -> ResponseReturnValue:
    if (model := _get_selected_model()) == _get_active_model():
        raise InputError("this model is in use; activate another first")
    _get_registry().remove_model(model)
    log_action("removed a segmentation model", detail=f"{model.title}, {model.identity}")
    return redirect_to(".list_models", "Removed.")


@blueprint.post("/reanalyse")
@allow_roles(TEACHERS)
@_check_model_revision
def reanalyse_cases() -> ResponseReturnValue:
    count = forms.get_integer("number_of_cases", 1, MAX_REANALYSIS_COUNT)
    active = _get_active_model()
    validate_model(active.directory, context.config.segmentation.backend)
    queued = 0
    for case_id in list_outdated_cases(active.identity, "ready")[:count]:
        with suppress(InputError):  # The case or its video has just been deleted.
            editing.queue_reanalysis(context.store, case_id)
            log_action("asked for a new analysis", case_id)
            queued += 1
    return redirect_to(
        ".list_models", f"Queued {format_count(queued, 'case')}. Annotations are kept."
    )


@blueprint.post("/reanalyse/stop")
@allow_roles(TEACHERS)
def stop_reanalysis() -> ResponseReturnValue:
    for case_id in list_outdated_cases(_get_active_model().identity, "analysing"):
        with suppress(InputError), context.store.edit_case(case_id) as case:
            if case.todo in (["reanalyse"], ["reanalyse", "second_look"]):
                case.complete_jobs("reanalyse")
    log_action("stopped the new analysis of old cases")
    return redirect_to(".list_models", "Stopped. The case under way is finished first.")


def _switch_model(model: RegisteredModel, is_rollback: bool) -> ResponseReturnValue:
    before = context.config.segmentation
    validate_model(model.directory, before.backend)
    update_config("segmentation", model=_get_registry().make_relative_path(model.directory))
    _get_registry().record_change(before.model, model.directory, is_rollback)
    action = "rolled back to" if is_rollback else "activated"
    log_action(f"{action} a segmentation model", detail=f"{model.title}, {model.identity}")
    return redirect_to(".list_models", f"{model.title} is used from the next case.")


def _get_selected_model() -> RegisteredModel:
    """Return the submitted model, provided that its weights are those that the page listed."""
    selected = request.form.get("model"), forms.get_text("identity")
    for model in _get_registry().list_models(_get_active_model().directory):
        if (model.title, model.identity) == selected:
            return model
    raise InputError(STALE_PAGE_MESSAGE)


def _get_active_model() -> RegisteredModel:
    return RegisteredModel.from_directory(context.config.segmentation.model)


def _get_registry() -> ModelRegistry:
    return ModelRegistry(context.store)

"""The health page and the retention rule."""

from flask import Blueprint, render_template
from flask.typing import ResponseReturnValue

from phacobox.admin.vlm_request import load_vlm_request
from phacobox.cases.retention import count_expired
from phacobox.cases.step_learning import load_unit_priors
from phacobox.config.loader import load_config, save_config
from phacobox.config.schema import RetentionSettings
from phacobox.errors import InputError
from phacobox.web import form_states as states
from phacobox.web import forms
from phacobox.web.auth.policy import ADMINISTRATORS, allow_roles
from phacobox.web.context import context, log_action, update_config
from phacobox.web.responses import redirect_to
from phacobox.web.revisions import check_revision
from phacobox.web.template_filters import format_count

blueprint = Blueprint("settings", __name__, url_prefix="/settings")
MAX_RETENTION_DAYS = 36500


@blueprint.get("")
@allow_roles(ADMINISTRATORS)
def show_health() -> str:
    return render_template(
        "settings/health.html",
        status=context.get_status(),
        loaded=load_config(context.store.data_directory),
        step_learning=load_unit_priors(context.store.site_directory).adaptation,
        has_teacher=context.accounts.load_accounts().has_teacher,
        vlm_waiting=load_vlm_request(context.store) is not None,
    )


@blueprint.post("/reset")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: {"Error": load_config(context.store.data_directory).error})
def reset_config() -> ResponseReturnValue:
    save_config(context.store.data_directory, {}, reset=True)
    log_action("reset the bad settings")
    return redirect_to("capture.show_settings", "Reset. Check the blanked regions.")


@blueprint.get("/storage")
@allow_roles(ADMINISTRATORS)
def show_storage() -> str:
    retention = context.config.retention
    return render_template(
        "settings/storage.html", retention=retention, rules=forms.RETENTION_RULES
    )


@blueprint.post("/storage")
@allow_roles(ADMINISTRATORS)
@check_revision(lambda: states.describe_settings(context.config.retention))
def save_retention() -> ResponseReturnValue:
    names = "video_days", "footage_days"
    days = {name: forms.get_integer(name, 1, MAX_RETENTION_DAYS) for name in names}
    rule = forms.get_choice("rule", forms.RETENTION_RULES)
    count = count_expired(context.store, RetentionSettings.model_validate({"rule": rule, **days}))
    if count and forms.get_text("cases_to_lose") != str(count):
        raise InputError(
            f"this deletes {format_count(count, 'video')} now, for good. "
            f"To go ahead, type {count} under “Videos deleted now”"
        )
    update_config("retention", rule=rule, **days)
    return redirect_to(".show_storage", "Retention rule saved.")

"""Starting and cancelling the adaptation of the segmentation model."""

from flask import Blueprint
from flask.typing import ResponseReturnValue

from phacobox.admin.adaptation_queue import AdaptationQueue, has_train_extra
from phacobox.labelling.adaptation import plan_adaptation
from phacobox.web.auth.policy import TEACHERS, allow_roles
from phacobox.web.context import context, log_action
from phacobox.web.queries import list_cases_to_label
from phacobox.web.responses import redirect_to

blueprint = Blueprint("adaptation", __name__, url_prefix="/settings/tracking-model/adaptation")
RECENT_CASE_COUNT = 500


@blueprint.post("")
@allow_roles(TEACHERS)
def start_adaptation() -> ResponseReturnValue:
    run = plan_adaptation(context.store, list_cases_to_label(RECENT_CASE_COUNT))
    AdaptationQueue(context.store).queue_run(run)
    log_action("started adapting the segmentation model")
    return redirect_to("segmentation_model.list_models", "Queued. It runs between cases.")


@blueprint.post("/cancel")
@allow_roles(TEACHERS)
def cancel_adaptation() -> ResponseReturnValue:
    AdaptationQueue(context.store).cancel_run()
    log_action("cancelled adapting the segmentation model")
    return redirect_to("segmentation_model.list_models", "Cancelled.")


def describe_adaptation() -> dict[str, object]:
    """Return the variables of adaptation.html. `progress` is None unless the job is running."""
    status = context.get_status()
    return {
        "run": AdaptationQueue(context.store).load_run(),
        "is_installed": has_train_extra(),
        "progress": status.storage.job_progress
        if status and status.storage.job == "adapt"
        else None,
    }

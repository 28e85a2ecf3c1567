"""The live view, and commands for the running case."""

from typing import Any, get_args

from flask import Blueprint, abort, jsonify, render_template, url_for
from flask.typing import ResponseReturnValue

from phacobox.constants import LiveCommand
from phacobox.report.rendering import format_duration
from phacobox.service.ipc.messages import SIGNAL_TITLES, Status
from phacobox.surgery.steps.timeline import STEP_TITLES
from phacobox.web import forms
from phacobox.web.auth.case_access import Permission, find_case
from phacobox.web.auth.policy import CLINICIANS, allow_roles
from phacobox.web.context import (
    context,
    get_user,
    is_teacher,
    log_action,
    log_view,
)
from phacobox.web.responses import redirect_to
from phacobox.web.template_filters import ALERT_TITLES

blueprint = Blueprint("live", __name__, url_prefix="/live")
# The audit log action and the user's message for each command.
COMMANDS = {
    "start": ("started a case by hand", "Case started."),
    "stop": ("stopped a case by hand", "Case stopped. Its report is being made."),
    "skip": ("asked to skip the next patient", "The next patient will not be recorded."),
    "unskip": ("cancelled the skip", "Recording carries on as usual."),
    "discard": ("discarded the running case", "Discarded. The rest of it is not recorded."),
}


@blueprint.get("")
@allow_roles(CLINICIANS)
def show_live() -> str:
    return render_template("live.html")


@blueprint.get("/status")
@allow_roles(CLINICIANS, background=True)
def get_status() -> ResponseReturnValue:
    status = context.get_status()
    if not status:
        return {"signal": "The recorder is not running", "state": "Stopped", "commands": []}
    live, watching = status.live, _can_watch(status)
    state: dict[str, Any] = {
        "signal": SIGNAL_TITLES[status.capture.signal],
        "good": status.capture.signal == "live",
        "state": _describe_state(status),
        "recording": bool(live.case_id),
        "case_id": live.case_id or "",
        "watching": watching,
        "commands": _list_allowed_commands(status),
        "problems": [problem.message for problem in status.problems if problem.level == "error"],
    }
    if watching:
        state |= {"landmarks": live.landmarks, "outlines": live.outlines}
    if watching and live.case_id:
        alerts = [(alert.time_s, ALERT_TITLES[alert.kind]) for alert in reversed(live.alerts)]
        state |= {
            "case": url_for("case.show_case", case_id=live.case_id),
            "elapsed": format_duration(live.case_s),
            "step": STEP_TITLES[live.step] if live.step else "Between steps",
            "risks": live.risks,
            "alerting": [ALERT_TITLES[kind] for kind in live.alerting],
            "alerts": [f"{format_duration(time_s)}  {title}" for time_s, title in alerts],
        }
    return jsonify(state)


@blueprint.get("/picture")
@allow_roles(CLINICIANS, background=True)
def get_preview() -> ResponseReturnValue:
    jpeg = context.link.preview()
    status = context.link.status()  # After the image: the patient may have changed.
    if not _can_watch(status):
        abort(403, "Only a teacher, or the surgeon of this case, can watch it.")
    if not jpeg:
        return "", 204
    log_view("watched live", status.live.case_id or "")
    return jpeg, {"Content-Type": "image/jpeg"}


@blueprint.post("/command")
@allow_roles(CLINICIANS)
def send_command() -> ResponseReturnValue:
    command: LiveCommand = forms.get_choice("command", get_args(LiveCommand))
    before = context.link.status()
    shown_case_id = forms.get_text("case_id")
    if error := before.live.find_command_error(command, shown_case_id):
        abort(409, f"Nothing was done: {error}.")
    if command not in _list_allowed_commands(before):
        abort(409, "That command is not available to you in the current state.")
    context.link.command(command, shown_case_id)
    case_id = before.live.case_id or context.link.status().live.case_id
    if command in ("start", "skip"):
        key = case_id if command == "start" and case_id else command
        context.command_authors[key] = get_user().name
    elif command == "unskip":
        context.command_authors.pop("skip", None)
    action, message = COMMANDS[command]
    log_action(action, case_id or "")
    return redirect_to(".show_live", message)


def _can_watch(status: Status) -> bool:
    """Between cases the video has no assigned surgeon, so only teachers can watch."""
    return is_teacher() or find_case(status.live.case_id, Permission.EDIT) is not None


def _list_allowed_commands(status: Status) -> list[str]:
    """A trainee can undo their own command, but starting a case does not assign it to them."""
    live, can_watch = status.live, _can_watch(status)

    def is_author(key: str | None) -> bool:
        return is_teacher() or context.command_authors.get(key or "") == get_user().name

    possible = {
        "start": not live.case_id and status.capture.signal == "live" and live.skip == "off",
        "stop": live.case_id and (can_watch or is_author(live.case_id)),
        "discard": live.case_id and can_watch,
        "skip": live.skip == "off",
        "unskip": live.skip != "off" and is_author("skip"),
    }
    return [command for command, allowed in possible.items() if allowed]


def _describe_state(status: Status) -> str:
    live = status.live
    if live.skip == "skipping":
        return "This patient is not being recorded"
    state = "Recording a case" if live.case_id else "Waiting for a case"
    return f"{state}; the next patient will be skipped" if live.skip == "armed" else state

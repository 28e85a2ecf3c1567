"""Computes the index rows of one case directory."""

import hashlib
import json
import logging
from collections import Counter
from datetime import timezone

from phacobox.errors import InputError
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.case import Case
from phacobox.storage.case_directory import CaseDirectory, compute_change_stamp, is_deletable
from phacobox.storage.index_schema import CASE_COLUMNS, CHARTED_METRICS
from phacobox.storage.person_names import make_person_key
from phacobox.storage.reviews import compute_mean_ratings, find_operator_key, get_reviewed_flags
from phacobox.surgery.result_schema import CaseResult, list_doubtful_steps
from phacobox.surgery.steps.timeline import is_whole_operation

TableRows = dict[str, list[dict[str, object]]]

log = logging.getLogger(__name__)


def compute_index_rows(directory: CaseDirectory) -> TableRows:
    """Return the rows by table name. The caller adds `case_id` to those of the detail tables."""
    row: dict[str, object] = dict.fromkeys(CASE_COLUMNS)
    row.update(id=directory.id, stamp=compute_change_stamp(str(directory.path)), kind="damaged")
    try:
        case, annotations = directory.load_case(), directory.load_annotations()
    except (InputError, OSError):
        log.error("The directory of case %s is unreadable, and is left unchanged", directory.id)
        return {"cases": [row]}
    try:
        result = directory.load_result()
    except (InputError, OSError):  # It can be regenerated, so the case is still listed.
        result = None
    row.update(_describe_case(case, annotations, result))
    return {"cases": [row], **_compute_detail_rows(annotations, result)}


def _describe_case(
    case: Case, annotations: CaseAnnotations, result: CaseResult | None
) -> dict[str, object]:
    started_at = case.started_at and case.started_at.astimezone(timezone.utc)
    statuses = Counter(flag.status for flag in get_reviewed_flags(result, annotations))
    return {
        **{name: value for name, value in (*annotations, *case) if name in CASE_COLUMNS},
        "state": case.state,
        "started_at": started_at and started_at.isoformat(timespec="seconds"),
        "doubtful": bool(case.doubtful_start or case.doubtful_end),
        "run": case.span and case.span.run,
        "deletable": is_deletable(case, annotations),
        "busy": case.is_running or bool(case.todo),
        "todo": " ".join(case.todo),
        "ready_jobs": " ".join(case.list_ready_jobs()),
        "job_priority": case.job_priority,
        "has_report": result is not None,
        "technique": annotations.technique or (result["technique"] if result else ""),
        "model": result["model"] if result else None,
        "eye_seen": bool(result and result["eye_seen"]),
        "whole": bool(result and is_whole_operation(step["step"] for step in result["steps"])),
        "tracking_quality": result and result.get("tracking_quality"),
        "doubtful_steps": bool(result and list_doubtful_steps(result["steps"])),
        "teacher_steps": _digest_teacher_steps(annotations),
        "flags_open": statuses["open"],
        "flags_confirmed": statuses["confirmed"],
    }


def _digest_teacher_steps(annotations: CaseAnnotations) -> str | None:
    if not (annotations.steps and annotations.steps_by_teacher):
        return None
    return hashlib.sha256(annotations.model_dump_json(include={"steps"}).encode()).hexdigest()[:16]


def _compute_detail_rows(annotations: CaseAnnotations, result: CaseResult | None) -> TableRows:
    steps, metrics = (result["steps"], result["step_metrics"]) if result else ([], [])
    people = annotations.map_operator_keys([step["step"] for step in steps])
    all_names = *annotations.operators.values(), annotations.surgeon
    names = {make_person_key(name): name for name in all_names}
    intervals = [(step["step"], step["start_s"], step["end_s"]) for step in steps]
    doubtful = list_doubtful_steps(steps)
    named_metrics = [{**row, "surgeon": names.get(people.get(row["step"], ""))} for row in metrics]
    return {
        "case_people": [
            {"person": key, "name": name, "operated": key in people.values()}
            for key, name in names.items()
            if key
        ],
        "case_flags": [
            {"person": find_operator_key(annotations, intervals, flag.start_s)}
            | {"kind": flag.kind, "status": flag.status}
            for flag in get_reviewed_flags(result, annotations)
        ],
        "case_steps": [
            {"step": row["step"], "person": people.get(row["step"], "")}
            | {name: None if row["step"] in doubtful else row.get(name) for name in CHARTED_METRICS}
            for row in metrics
        ],
        "case_metrics": [{"steps": json.dumps(named_metrics)}],
        "case_ratings": [
            {**scale._asdict(), "mean": mean}
            for scale, mean in compute_mean_ratings(annotations).items()
        ],
    }

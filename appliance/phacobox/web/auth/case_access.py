"""Per-case permissions. All case queries, for lists and for single cases, go through here."""

import json
import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from pathlib import Path
from typing import Any

from flask import abort

from phacobox.cases.pseudonymisation import pseudonymise_result
from phacobox.storage.annotations import CaseAnnotations, CaseComment, FlagReview
from phacobox.storage.case import Case
from phacobox.storage.case_directory import CaseDirectory
from phacobox.storage.person_names import make_person_key
from phacobox.surgery.result_schema import CaseResult
from phacobox.web.context import context, get_user
from phacobox.web.export_helpers import load_privacy_config


class Permission(IntEnum):
    VIEW = 1  # A shared example: video and findings, without identifiers.
    EDIT = 2  # The user's own case.
    MANAGE = 3  # Also assign, share, split, merge and delete.


PERMISSION_SQL = {
    "teacher": f"{Permission.MANAGE:d}",
    "trainee": f"""CASE WHEN kind != 'case' THEN 0
        WHEN own.person IS NOT NULL THEN {Permission.EDIT:d}
        WHEN example THEN {Permission.VIEW:d} ELSE 0 END""",
    "engineer": "0",
}
# NULL for Permission.VIEW before any filter runs, so that a search cannot reveal them.
PRIVATE_COLUMNS = ("patient", "started_at", "surgeon", "eye")
SHARED_COLUMNS = """id, kind, state, stored_at_s, duration_s, doubtful, video_removed, has_report,
    technique, starred, example, simulated, model, eye_seen, whole, flags_open, flags_confirmed,
    doubtful_steps, tracking_quality"""


Row = dict[str, Any]


def query_cases(permission: Permission, sql: str, /, **values: object) -> list[Row]:
    """Run `sql`, where table `accessible_cases` has the cases that the user has `permission` on."""
    is_editor = f"permission >= {Permission.EDIT:d}"
    private = (f"CASE WHEN {is_editor} THEN {name} END AS {name}" for name in PRIVATE_COLUMNS)
    view = f"""WITH accessible_cases AS (
        SELECT permission, {SHARED_COLUMNS}, {", ".join(private)}
        FROM (SELECT cases.*, {PERMISSION_SQL[get_user().role]} AS permission FROM cases
            LEFT JOIN case_people AS own ON own.case_id = cases.id AND own.person = :me)
        WHERE permission >= {permission:d} AND kind IN ('case', 'footage'))"""
    return context.store.query(f"{view} {sql}", {**values, "me": get_user().key})


def find_case(case_id: str | None, permission: Permission) -> Row | None:
    rows = query_cases(permission, "SELECT * FROM accessible_cases WHERE id = :id", id=case_id)
    return rows[0] if rows else None


def find_cases(case_ids: list[str]) -> list[Row]:
    sql = "SELECT * FROM accessible_cases WHERE id IN (SELECT value FROM json_each(:ids))"
    return query_cases(Permission.EDIT, sql, ids=json.dumps(case_ids))


@dataclass
class AuthorisedCase:
    """Created only by `open_case`, and the views' only access to a case's files."""

    row: Row
    directory: CaseDirectory

    @property
    def id(self) -> str:
        return str(self.row["id"])

    @property
    def is_editable(self) -> bool:
        return bool(self.row["permission"] >= Permission.EDIT)

    @property
    def is_manageable(self) -> bool:
        return bool(self.row["permission"] >= Permission.MANAGE)

    @cached_property
    def record(self) -> Case:
        return self.directory.load_case()

    @cached_property
    def annotations(self) -> CaseAnnotations:
        annotations = self.directory.load_annotations()
        if self.is_editable:
            return annotations
        names = annotations.surgeon, *annotations.operators.values()
        operators = set(map(make_person_key, names))
        entries: list[FlagReview | CaseComment] = [*annotations.reviews, *annotations.comments]
        for entry in entries:
            entry.by = "the surgeon" if make_person_key(entry.by) in operators else entry.by
        if annotations.patient:
            reference = re.compile(rf"(?<!\w){re.escape(annotations.patient)}(?!\w)", re.IGNORECASE)
            for comment in annotations.comments:
                comment.text = reference.sub("the patient", comment.text)
        visible_fields = ("technique", "example", "steps", "reviews", "comments")
        return CaseAnnotations(**{name: getattr(annotations, name) for name in visible_fields})

    @cached_property
    def result(self) -> CaseResult | None:
        result = self.directory.load_result()
        if result and not self.is_editable:
            return pseudonymise_result(result) | {"surgeon": None, "lens": None}
        return result

    @property
    def is_playable(self) -> bool:
        if self.is_editable and self.record.span and not self.record.video_removed:
            return bool(self.record.duration_s)
        return self.get_video() is not None

    def get_video(self) -> Path | None:
        """Return the original for editors, and a masked copy for viewers."""
        if self.is_editable:
            video = self.directory.find_video()
            return video or context.video_cache.get_partial_video(self.directory)
        return context.video_cache.get_masked_video(self.directory, load_privacy_config())


def open_case(case_id: str, permission: Permission) -> AuthorisedCase:
    """An inaccessible case gives the same 404 as a missing one."""
    if not (row := find_case(case_id, Permission.VIEW)):
        abort(404, "There is no such case, or it is not one of yours.")
    if row["permission"] < permission:
        who = "a teacher" if permission is Permission.MANAGE else "its surgeon or a teacher"
        abort(403, f"Only {who} can do that with this case.")
    return AuthorisedCase(row, context.store.get_case_directory(case_id))

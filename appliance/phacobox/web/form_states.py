"""The stored values that each form overwrites or acts on. Templates call these as `states`.

The set of titles in a state must not depend on the stored values, unless a missing title is safe:
`check_revision` ignores submitted titles that the current state lacks.
"""

import json
import zlib
from collections.abc import Iterable

from phacobox.admin.accounts import Account
from phacobox.admin.certificates import CertificateInfo
from phacobox.admin.model_registry import RegisteredModel
from phacobox.admin.rubrics import Rubric
from phacobox.admin.vlm_request import VlmServerRequest
from phacobox.config.privacy import PrivacySettings
from phacobox.config.schema import Config
from phacobox.iol.biometry import Biometry
from phacobox.iol.model import IolModel
from phacobox.storage.labels import FrameLabel
from phacobox.storage.reviews import ReviewedFlag
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES
from phacobox.surgery.steps.timeline import STEP_TITLES
from phacobox.web.auth.case_access import AuthorisedCase, Row
from phacobox.web.context import get_user
from phacobox.web.revisions import FormState
from phacobox.web.template_filters import (
    EYE_TITLES,
    TECHNIQUE_TITLES,
    format_case,
    format_datetime_input,
    format_precise_time,
)


def describe_details(case: AuthorisedCase) -> FormState:
    annotations = case.annotations
    return {
        "Surgeon": annotations.surgeon,
        "Patient reference": annotations.patient,
        "Date and time": format_datetime_input(case.record.started_at).replace("T", " "),
        "Eye": EYE_TITLES.get(annotations.eye),
        "Technique": TECHNIQUE_TITLES.get(annotations.technique, "as detected"),
        "Shared as an example": "yes" if annotations.example else "no",
    }


def describe_star(case: AuthorisedCase) -> FormState:
    return {"Starred": "yes" if case.annotations.starred else "no"}


def describe_steps(case: AuthorisedCase) -> FormState:
    steps = (
        f"{STEP_TITLES[step.step]} {format_precise_time(step.start_s)}"
        f" to {format_precise_time(step.end_s)}"
        for step in case.annotations.steps or []
    )
    return {"Steps": ", ".join(steps) or "as detected"}


def describe_operators(case: AuthorisedCase) -> FormState:
    operators = case.annotations.operators.items()
    others = ", ".join(f"{STEP_TITLES[step]} by {name}" for step, name in operators)
    return {"Surgeon": case.annotations.surgeon, "Other operators": others}


def describe_biometry(case: AuthorisedCase) -> FormState:
    stored = case.annotations.biometry
    values = Biometry.from_json(stored).to_form() if stored else {}
    return {"Patient reference": case.annotations.patient, "Biometry": _join(values.items())}


def describe_rating(case: AuthorisedCase, rubric: Rubric) -> FormState:
    own = (
        x for x in case.annotations.ratings if (x.by, x.rubric) == (get_user().name, rubric.name)
    )
    return {"Your rating": _join((item.item, item.score) for x in own for item in x.scores)}


def describe_verdict(flag: ReviewedFlag | None) -> FormState:
    if not (flag and flag.review):
        return {}
    return {COMPLICATION_TITLES[flag.kind]: f"{flag.status} by {flag.review.by}"}


def describe_boundaries(case: AuthorisedCase) -> FormState:
    return {
        "Uncertain start": case.record.doubtful_start,
        "Uncertain end": case.record.doubtful_end,
    }


def describe_contents(case: AuthorisedCase) -> FormState:
    """For splitting and deleting: whose case it is, and how much has been entered."""
    annotations = case.annotations
    entries = {
        "Comments": len(annotations.comments),
        "Ratings": len(annotations.ratings),
        "Reviewed flags": len(annotations.reviews),
    }
    return {"Kind": case.record.kind, **describe_details(case), **describe_star(case), **entries}


def describe_cases(rows: Iterable[Row]) -> FormState:
    return {f"Case {row['id']}": format_case(row) for row in rows}


def describe_frame(label: FrameLabel) -> FormState:
    checksum = zlib.crc32(json.dumps(label.masks).encode())
    status = f"finished by {label.by}" if label.state == "done" else label.state
    return {"This frame": f"{status} (mask checksum {checksum:08x})"}


def describe_account(account: Account) -> FormState:
    status = "disabled" if account.disabled else "enabled"
    credential = "has a password" if account.password else "has no password"
    return {account.name: f"{account.role}, {status}, {credential}"}


def describe_settings(table: object, *keys: str) -> FormState:
    """Describe `keys`, or all keys, of a configuration table. Name keys to leave out secrets."""
    return {key.replace("_", " "): str(getattr(table, key)) for key in keys or vars(table)}


def describe_model_settings(config: Config) -> FormState:
    verification = describe_settings(config.second_look, "sam", "vlm", "whole_case")
    return {**describe_settings(config.segmentation, "backend"), **verification}


def describe_regions(privacy: PrivacySettings) -> FormState:
    regions = (
        "({:.4g}%, {:.4g}%, {:.4g}%, {:.4g}%)".format(*(100 * edge for edge in region))
        for region in privacy.blank_regions
    )
    return {"Saved regions (left, top, width, height)": ", ".join(regions)}


def describe_vlm_server(config: Config, pending: VlmServerRequest | None) -> FormState:
    server = describe_settings(config.second_look, "vlm_url", "vlm_model")
    return {**server, "Pending request": pending and f"{pending.url} by {pending.by}"}


def describe_active_model(model: RegisteredModel) -> FormState:
    return {"Model in use": f"{model.title}, {model.identity}"}


def describe_lens_model(model: IolModel) -> FormState:
    return {"IOL model": f"{model.name}, fitted on {model.eye_count} eyes"}


def describe_rubric(rubric: Rubric | None) -> FormState:
    return {"Rubric": rubric and f"{rubric.name}, version {rubric.version}"}


def describe_certificate(certificate: CertificateInfo | None) -> FormState:
    return {"Certificate": certificate and f"{certificate.subject}, {certificate.fingerprint}"}


def _join(pairs: Iterable[tuple[str, object]]) -> str:
    return ", ".join(f"{name} {value}" for name, value in pairs)

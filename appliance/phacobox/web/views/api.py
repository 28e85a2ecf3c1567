"""The JSON API, Prometheus metrics and the health check."""

from collections.abc import Iterator
from typing import Any

from flask import Blueprint, url_for
from flask.typing import ResponseReturnValue
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from phacobox.cases.pseudonymisation import pseudonymise_result
from phacobox.service.ipc.messages import SIGNAL_TITLES
from phacobox.storage.reviews import get_reviewed_flags
from phacobox.web import forms
from phacobox.web.auth.case_access import AuthorisedCase, Permission
from phacobox.web.auth.policy import ADMINISTRATORS, CLINICIANS, allow_roles
from phacobox.web.context import context, log_action
from phacobox.web.export_helpers import IDENTIFYING_COLUMNS, describe_disclosure, is_identified
from phacobox.web.queries import FILTER_NAMES, CaseSearch

blueprint = Blueprint("api", __name__)
MAX_CASES = 1000
COLUMNS = ("id", "state", "duration_s", "surgeon", "technique", "flags_open", "flags_confirmed")


@blueprint.get("/health")
@allow_roles(None)
def get_health() -> ResponseReturnValue:
    status = context.get_status()
    text, code = ("ok\n", 200) if status and status.healthy else ("not ok\n", 503)
    return text, code, {"Content-Type": "text/plain"}


@blueprint.get("/api/v1/cases")
@allow_roles(CLINICIANS, token="cases")
def list_cases() -> ResponseReturnValue:
    forms.require_known_parameters(*FILTER_NAMES, "identified", "limit", "offset")
    search, identified = CaseSearch(Permission.EDIT), is_identified()
    limit = forms.get_integer("limit", 1, MAX_CASES, default=100)
    rows = search.list_cases(limit, forms.get_integer("offset", 0, 10**9, default=0))
    log_action("listed cases by API", detail=describe_disclosure(identified))
    cases = [_serialise_case(row, identified) for row in rows]
    return {"total": search.count_cases(), "cases": cases}


@blueprint.get("/api/v1/cases/<case_id>")
@allow_roles(CLINICIANS, token="cases", case=Permission.EDIT)
def get_case(case: AuthorisedCase) -> ResponseReturnValue:
    forms.require_known_parameters("identified")
    identified, annotations = forms.is_checked("identified"), case.annotations
    log_action("read the results by API", case.id, describe_disclosure(identified))
    result = case.result if identified or not case.result else pseudonymise_result(case.result)
    reviewed = [flag.to_json() for flag in get_reviewed_flags(case.result, annotations)]
    return _serialise_case(case.row, identified) | {
        "result": result,
        "reviewed_flags": reviewed,
        "operators": annotations.operators,
        "ratings": [rating.model_dump() for rating in annotations.ratings],
        **(
            {"comments": [entry.model_dump() for entry in annotations.comments]}
            if identified
            else {}
        ),
    }


@blueprint.get("/metrics")
@allow_roles(ADMINISTRATORS, token="metrics")
def get_metrics() -> ResponseReturnValue:
    return generate_latest(_StatusCollector()), {"Content-Type": CONTENT_TYPE_LATEST}


class _StatusCollector(Collector):
    def collect(self) -> Iterator[Metric]:
        status = context.get_status()
        yield _make_gauge("healthy", "The pipeline is advancing", bool(status and status.healthy))
        if not status:
            return
        capture, live, storage = status.capture, status.live, status.storage
        yield _make_gauge("uptime_seconds", "Since the service started", status.uptime_s)
        yield _make_gauge("safe_mode", "The configuration has an error", bool(status.config_error))
        yield _make_gauge("problems", "Listed on the health page", len(status.problems))
        yield _make_gauge("latency_seconds", "Capture to analysis, p99", live.latency_ms / 1000)
        yield _make_gauge("disk_free_bytes", "On the data disk", storage.free_bytes)
        yield _make_gauge("cases", "Stored", storage.cases)
        yield _make_gauge(
            "cases_queued", "Waiting for analysis or flag verification", storage.queued
        )
        yield _make_gauge("cases_failed", "Whose analysis keeps failing", storage.failed_cases)
        if storage.hours_left is not None:
            yield _make_gauge(
                "recording_left_seconds", "At the current bit rate", storage.hours_left * 3600
            )
        signal = GaugeMetricFamily("phacobox_signal", "The input's state", labels=["state"])
        for state in SIGNAL_TITLES:
            signal.add_metric([state], state == capture.signal)
        yield signal
        frames = {
            "captured": capture.frames,
            "recorded": capture.frames_recorded,
            "dropped": capture.frames_dropped,
            "analysed": live.frames_analysed,
            "skipped": live.frames_skipped,
        }
        yield _make_counter("frames", "By outcome", "outcome", frames)
        yield _make_counter("restarts", "Of each worker", "worker", status.restarts)


def _make_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"phacobox_{name}", description, float(value))


def _make_counter(name: str, description: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"phacobox_{name}", description, labels=[label])
    for key, count in counts.items():
        family.add_metric([key], count)
    return family


def _serialise_case(row: dict[str, Any], identified: bool) -> dict[str, Any]:
    names = COLUMNS + IDENTIFYING_COLUMNS if identified else COLUMNS
    return {name: row[name] for name in names} | {"url": url_for(".get_case", case_id=row["id"])}

"""The Jinja environment, and self-contained HTML files."""

import base64
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from phacobox import __version__
from phacobox.constants import DISCLAIMER
from phacobox.report.figure_archive import FigureArchive
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES
from phacobox.surgery.metrics.definitions import METRICS
from phacobox.surgery.result_schema import CaseResult, is_doubtful, list_doubtful_steps
from phacobox.surgery.steps.timeline import STEP_TITLES

TEMPLATES = Path(__file__).parent / "templates"
NOT_MEASURED = "–"
TECHNIQUE_TITLES = {"phaco": "Phacoemulsification", "msics": "Manual small-incision surgery"}
LANDMARK_TITLES = {
    "pupil": "Pupil centre",
    "limbus": "Limbus centre",
    "blade": "Blade",
    "forceps": "Forceps",
    "second_instrument": "Second instrument",
    "sponge": "Sponge",
    "cannula": "Cannula",
    "phaco": "Phaco tip",
    "irrigation_aspiration": "Aspirator",
    "lens_injector": "Lens injector",
}


def format_duration(seconds: float | None) -> str:
    """Format 75 as "1:15"."""
    if seconds is None:
        return NOT_MEASURED
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def format_number(value: float | None, decimals: int = 0) -> str:
    return NOT_MEASURED if value is None else f"{value:,.{decimals}f}".replace("-", "−")


def format_metric(value: float | None, metric: str, with_unit: bool = False) -> str:
    definition = METRICS[metric]
    if definition.unit == "s" and not definition.decimals:
        return format_duration(value)
    unit = {"%": "%", "": ""}.get(definition.unit, f"\u00a0{definition.unit}")
    return format_number(value, definition.decimals) + (
        unit if with_unit and value is not None else ""
    )


def add_report_helpers(environment: Environment) -> Environment:
    """Let `environment`, such as Flask's, render the sections in TEMPLATES."""
    environment.filters.update(
        clock=format_duration,
        number=format_number,
        measured=format_metric,
        step_title=STEP_TITLES.__getitem__,
        landmark_title=LANDMARK_TITLES.__getitem__,
    )
    environment.globals.update(
        is_doubtful=is_doubtful,
        list_doubtful_steps=list_doubtful_steps,
        COMPLICATION_TITLES=COMPLICATION_TITLES,
        METRICS=METRICS,
        TECHNIQUE_TITLES=TECHNIQUE_TITLES,
        DISCLAIMER=DISCLAIMER,
        VERSION=__version__,
    )
    return environment


@cache
def load_stylesheet() -> str:
    """Return the shared rules, then those of each section that has its own."""
    files = sorted(TEMPLATES.parent.glob("*.css"), key=lambda f: (f.stem != "report", f.stem))
    return "\n".join(file.read_text(encoding="utf-8") for file in files)


def render_file(template: str, **context: Any) -> str:
    """Render a self-contained page; `template` extends "file.html"."""
    return (
        _get_environment()
        .get_template(template)
        .render(stylesheet=Markup(load_stylesheet()), **context)
    )


def render_report(result: CaseResult, figures: FigureArchive, **context: Any) -> str:
    def picture_url(name: str) -> str:
        return f"data:image/jpeg;base64,{base64.b64encode(figures.images[name]).decode()}"

    return render_file(
        "report.html", result=result, figures=figures.data, picture_url=picture_url, **context
    )


@cache
def _get_environment() -> Environment:
    return add_report_helpers(
        Environment(
            loader=FileSystemLoader(TEMPLATES),
            autoescape=True,
            undefined=StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
    )

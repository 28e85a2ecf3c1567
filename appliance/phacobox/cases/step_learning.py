"""Learns the unit's own step priors from the cases whose steps a teacher has saved."""

import logging
from pathlib import Path

from phacobox.errors import InputError
from phacobox.storage.index_schema import NEWEST_FIRST
from phacobox.storage.json_document import JsonDocument
from phacobox.storage.store import Store
from phacobox.surgery.observations import Observations
from phacobox.surgery.result_schema import OBSERVATIONS_FILE
from phacobox.surgery.steps.adaptation import Adaptation, CorrectedCase, cross_validate
from phacobox.surgery.steps.priors import PHASES, Priors, load_default_priors
from phacobox.surgery.steps.timeline import validate_steps

UNIT_PRIORS_FILE = "step-priors.json"
MAX_CASES = 20

log = logging.getLogger(__name__)


class UnitPriors(JsonDocument):
    """They describe the errors of one segmentation model, so apply only to that model's cases."""

    model: str = ""
    sources: dict[str, str] = {}  # the digest of each case's steps, by case id
    adaptation: Adaptation | None = None

    def get_priors_by_model(self) -> dict[str, Priors]:
        priors = self.adaptation and self.adaptation.priors
        return {self.model: priors} if priors and tuple(priors) == PHASES else {}


def load_unit_priors(site_directory: Path) -> UnitPriors:
    """The file is derived from the cases, so a damaged one is ignored until it is relearned."""
    try:
        return UnitPriors.load_or_default(site_directory / UNIT_PRIORS_FILE)
    except InputError as error:
        log.warning("Using the default step priors: %s", error)
        return UnitPriors()


def update_unit_priors(store: Store) -> None:
    """Relearn the priors if the latest corrected cases have changed."""
    rows = store.query(
        f"""SELECT id, model, teacher_steps FROM cases WHERE teacher_steps IS NOT NULL
            AND kind = 'case' AND whole AND technique = 'phaco' AND NOT simulated
        ORDER BY {NEWEST_FIRST} LIMIT {MAX_CASES}"""
    )
    model = rows[0]["model"] if rows else ""
    sources = {row["id"]: row["teacher_steps"] for row in rows if row["model"] == model}
    current = load_unit_priors(store.site_directory)
    if (current.model, current.sources) == (model, sources):
        return
    cases = []
    for case_id in sources:
        try:
            directory = store.get_case_directory(case_id)
            frames = Observations.load(directory.path / OBSERVATIONS_FILE).frames
            annotated = directory.load_annotations().steps or []
            steps = validate_steps((step.step, step.start_s, step.end_s) for step in annotated)
        except (InputError, FileNotFoundError) as error:
            log.warning("Not learning steps from case %s: %s", case_id, error)
        else:
            cases.append(CorrectedCase(frames, steps, load_default_priors()))
    adaptation = cross_validate(cases, load_default_priors())
    learned = UnitPriors(model=model, sources=sources, adaptation=adaptation)
    learned.save(store.site_directory / UNIT_PRIORS_FILE)

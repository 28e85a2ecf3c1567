"""Writes the results of a stored case from its observations and annotations."""

from phacobox.analysis.pipeline import CasePipeline, needs_verification
from phacobox.cases.step_learning import load_unit_priors
from phacobox.config.loader import load_config
from phacobox.storage.case import Case
from phacobox.storage.case_directory import CaseDirectory
from phacobox.storage.store import Store
from phacobox.surgery.findings import Findings
from phacobox.surgery.observations import Observations


def refresh_report(store: Store, case_id: str) -> None:
    """Rewrite the results without reading video, as after corrected steps."""
    with store.edit_case(case_id) as case:
        directory = store.get_case_directory(case_id)
        if observations := directory.load_observations():
            write_case_report(directory, case, observations, changed=False)
        case.complete_jobs("report")


def write_case_report(
    directory: CaseDirectory, case: Case, observations: Observations, *, changed: bool
) -> None:
    """The caller locks `case` and saves it afterwards. `changed` also saves `observations`."""
    pipeline = create_case_pipeline(directory, case)
    findings = pipeline.compute_findings(observations)
    pipeline.write_results(observations, findings, observations_changed=changed)
    config = load_config(directory.path.parents[1]).config  # DATA/cases/ID
    whole_case = config.second_look.whole_case and case.kind == "case"
    if needs_verification(findings, whole_case) and not case.is_running and not case.video_removed:
        case.queue_jobs("second_look")


def create_case_pipeline(directory: CaseDirectory, case: Case) -> CasePipeline:
    annotations = directory.load_annotations()
    steps = annotations.steps
    return CasePipeline(
        directory.path,
        steps=None if steps is None else [(x.step, x.start_s, x.end_s) for x in steps],
        technique=annotations.technique or None,
        limbus_mm=annotations.limbus_mm,
        surgeon=annotations.surgeon or None,
        date=case.started_at.astimezone().date().isoformat() if case.started_at else None,
        step_priors=load_unit_priors(directory.path.parents[1] / "site").get_priors_by_model(),
        extra={"lens": annotations.lens} if annotations.lens else {},
    )


def compute_case_findings(directory: CaseDirectory, observations: Observations) -> Findings:
    return create_case_pipeline(directory, directory.load_case()).compute_findings(observations)

"""`phacobox models`: fetch SAM 2 and the VLM on a workstation, and qualify them on the unit."""

import os
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from phacobox.analysis.verification import model_loader, qualification, qualification_examples
from phacobox.analysis.verification.qualification import Qualification
from phacobox.analysis.verification.qualification_examples import QualificationExample
from phacobox.box.health_probes import may_have_active_case
from phacobox.box.host import DATA_DIRECTORY
from phacobox.cli.arguments.common import parse_verification_settings
from phacobox.config.loader import load_config
from phacobox.config.verification import VerificationSettings
from phacobox.constants import PUPIL
from phacobox.errors import InputError
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import Scenario
from phacobox.storage.store import Store
from phacobox.util.privileges import switch_to_owner
from phacobox.vision.sam import SamModel, SamPrompt
from phacobox.vision.signs.sam_refinement import MIN_AGREEMENT_IOU, compute_iou
from phacobox.vision.vlm_client import VlmClient, VlmError

EXIT_CHECK_FAILED = 1


def run(arguments: Namespace) -> int:
    if arguments.action == "check":
        settings = parse_verification_settings(arguments)
        if arguments.data:
            return _check_unit(arguments.data, settings, arguments.examples)
        return _check_models(settings, arguments.examples, settings.models)
    from phacobox_models.download import fetch_models  # Needs the `fetch` extra.

    fetch_models(arguments.models, arguments.sam, arguments.vlm)
    print(f"Ready: {arguments.models}. Copy it to the unit, and run `phacobox models check` there.")
    return 0


def _check_unit(
    data_directory: Path, cli_settings: VerificationSettings, examples_directory: Path | None
) -> int:
    """Run as the service's account, which alone may reach the VLM server through the firewall."""
    if replace(cli_settings, vlm_api_key="") != VerificationSettings():
        raise InputError("--data takes the models from the unit's settings, so give no others")
    switch_to_owner(data_directory)
    store, loaded = Store(data_directory, create=False), load_config(data_directory)
    if loaded.error:
        raise InputError(loaded.error)
    if may_have_active_case(data_directory):
        raise InputError("a case may be running; check the models between cases")
    os.nice(19)  # A case may still start.
    examples_directory = examples_directory or store.cases_directory
    return _check_models(loaded.config.second_look, examples_directory, store.site_directory)


def _check_models(
    settings: VerificationSettings, examples_directory: Path | None, record_directory: Path
) -> int:
    reviewed = []
    if examples_directory:
        reviewed = qualification_examples.load_reviewed_examples(examples_directory)
        print(f"Reviewed flags found: {len(reviewed)}")
    for manifest in sorted(settings.models.glob(f"[!.]*/{model_loader.MANIFEST_FILE}")):
        source = model_loader.verify_manifest(manifest.parent)
        print(f"{manifest.parent.name}: files intact, from {source}")
    directory = record_directory / qualification.CHECKS_DIRECTORY
    if not os.access(next(x for x in (directory, *directory.parents) if x.exists()), os.W_OK):
        raise InputError(f"{directory}: not writable; on a unit, use --data {DATA_DIRECTORY}")
    results: dict[str, Qualification] = {}
    if sam := model_loader.open_sam(settings):
        results[sam.identity] = _check_sam(sam, reviewed)
    else:
        print("SAM 2: none")
    try:
        if vlm := model_loader.open_vlm(settings):
            with vlm:
                results[vlm.identity] = _check_vlm(vlm, reviewed)
        else:
            print("VLM: none")
    except VlmError as error:
        raise InputError(f"{settings.vlm_url or settings.models}: the VLM {error}") from error
    if not results:
        raise InputError(f"{settings.models}: no models here; `phacobox models fetch` gets them")
    for identity, result in results.items():
        if reviewed or result.failed:  # A run without evidence keeps an earlier qualification.
            qualification.save_qualification(record_directory, identity, result)
    return EXIT_CHECK_FAILED if any(result.failed for result in results.values()) else 0


def _check_sam(sam: SamModel, reviewed: list[QualificationExample]) -> Qualification:
    rendered = EyeRenderer(seed=0).render(Scenario(seed=0).get_scene(-1))
    embedding = sam.encode_image(rendered.rgb)
    x, y = rendered.points["pupil"]
    prediction = sam.predict_mask(embedding, SamPrompt([(x - 20, y), (x + 20, y)], [(0, 0)]))
    iou = compute_iou(prediction.render_mask(embedding.size), rendered.labels == PUPIL)
    tallies = qualification.score_sam(sam.identity, reviewed)
    result = Qualification(iou >= MIN_AGREEMENT_IOU, tallies)
    _print_qualification(f"SAM 2 ({sam.name})", f"a simulated pupil (IoU {iou:.2f})", result)
    return result


def _check_vlm(vlm: VlmClient, reviewed: list[QualificationExample]) -> Qualification:
    synthetic = qualification_examples.generate_synthetic_examples()
    with tqdm(total=len(synthetic) + len(reviewed), leave=False, disable=None) as bar:
        result = qualification.qualify_vlm(vlm, synthetic, reviewed, bar.update)
    _print_qualification(f"VLM ({vlm.name})", "the colour test", result)
    return result


def _print_qualification(name: str, basic_test: str, result: Qualification) -> None:
    print(f"{name}: {'passed' if result.sees else 'FAILED'} on {basic_test}")
    for counts in result.tallies:
        min_count = qualification.MIN_EXAMPLES[counts.source]
        verdict = "FAILED" if counts.failed else f"needs {min_count} of each"
        verdict = "passed" if counts.passed else verdict
        print(
            f"  {counts.kind:16} {counts.source:9} found {counts.found} of {counts.positives}, "
            f"cleared {counts.cleared} of {counts.negatives}: {verdict}"
        )
    if result.kinds:
        print(f"  Qualified for {', '.join(result.kinds)}: it now decides those flags.")
    else:
        print("  Not qualified by this run. An unqualified model's output changes no verdict.")

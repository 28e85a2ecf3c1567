"""`phacobox batch`: analyse every recording below a directory, and write one summary table."""

import sys
from argparse import Namespace
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from shlex import quote

from tqdm import tqdm

from phacobox import __version__
from phacobox.batch.dask_executor import DaskExecutor, TlsFiles, WorkerRequirements
from phacobox.batch.discovery import RecordingArchive, find_recordings
from phacobox.batch.importer import UnitFullError, import_batch_case, sync_metadata
from phacobox.batch.local_executor import get_default_job_count, run_locally
from phacobox.batch.metadata import RecordingMetadata, read_metadata
from phacobox.batch.result_store import BatchResultStore
from phacobox.batch.state import DONE, FAILED, GONE, SUMMARY_FILE, BatchState
from phacobox.batch.task import AnalysisOptions, BatchTask
from phacobox.batch.worker_process import describe_error
from phacobox.cli.arguments.common import parse_verification_settings
from phacobox.errors import InputError
from phacobox.storage.store import Store
from phacobox.surgery.findings import SEVERAL_OPERATIONS_NOTICE
from phacobox.surgery.result_schema import RESULT_FILE
from phacobox.util.parallel import get_cpu_count
from phacobox.util.privileges import switch_to_owner
from phacobox.vision.segmenter import Segmenter, compute_model_name

EXIT_PARTIAL_FAILURE = 1
PROGRESS_FORMAT = "{desc} {percentage:3.0f}%|{bar}| [{elapsed}, {remaining} left]"


def run(arguments: Namespace) -> int:
    root: Path = arguments.folder.resolve()
    output_directory = (arguments.out or Path(f"{root.name}-results")).resolve()
    _validate_arguments(arguments, root, output_directory)
    settings = parse_verification_settings(arguments)
    if arguments.into:
        switch_to_owner(arguments.into)
    results = BatchResultStore(output_directory)
    by_folder = results.resolve_by_folder(arguments.by_folder)
    archive = find_recordings(root, by_folder, [*filter(None, [output_directory, arguments.into])])
    for line in archive.describe_skipped():
        _print_message(line)
    metadata = _load_metadata(arguments.details, archive) if arguments.details else {}
    state = BatchState(results, archive, compute_model_name(arguments.model))
    with ExitStack() as stack:
        cluster = None
        if arguments.scheduler:
            tls_files = TlsFiles(arguments.tls_ca_file, arguments.tls_cert, arguments.tls_key)
            use_tls = tls_files.ca_file and tls_files.certificate
            cluster = DaskExecutor(arguments.scheduler, tls_files if use_tls else None)
            stack.enter_context(cluster.client)
        stack.enter_context(results.lock_output(by_folder))
        state.plan_tasks(metadata, reanalyse_outdated=bool(arguments.model or arguments.reanalyse))
        _print_plan(state)
        job_count = min(arguments.jobs or get_default_job_count(), len(state.pending) or 1)
        # The paths are absolute, because a cluster's workers have another working directory.
        threads = 1 if cluster else get_cpu_count() // job_count
        settings = replace(settings, models=settings.models.absolute(), threads=threads)
        model = arguments.model and arguments.model.absolute()
        options = AnalysisOptions(model, arguments.backend, settings)
        try:
            if state.pending:
                _run_tasks(state, options, cluster, root, job_count)
            rejected_count = _import_results(state, arguments.into) if arguments.into else 0
        finally:
            counts = state.write_summary()
    gone = f" Recording gone: {counts[GONE]}." if counts[GONE] else ""
    print(f"Done: {counts[DONE]}. Failed: {counts[FAILED]}.{gone}")
    print(f"Table: {output_directory / SUMMARY_FILE}")
    return EXIT_PARTIAL_FAILURE if counts[FAILED] or rejected_count else 0


def _print_message(line: str) -> None:
    tqdm.write(line, file=sys.stderr)


def _validate_arguments(arguments: Namespace, root: Path, output_directory: Path) -> None:
    if root.is_relative_to(output_directory):
        raise InputError(f"{output_directory}: contains the archive; choose another --out")
    if arguments.jobs is not None and not 1 <= arguments.jobs <= get_cpu_count():
        raise InputError(f"--jobs must be from 1 to {get_cpu_count()}, the number of cores")
    if (table := arguments.details) and table.resolve() == output_directory / SUMMARY_FILE:
        raise InputError(f"{table}: each run replaces it; save yours under another name")
    if (unit := arguments.into) and not (unit / "cases").is_dir() and any(unit.glob("*")):
        raise InputError(f"{unit}: neither a Phacobox data directory nor empty")


def _load_metadata(file: Path, archive: RecordingArchive) -> dict[str, RecordingMetadata]:
    metadata, unmatched = read_metadata(file, archive.recordings)
    if unmatched:
        rows = ", ".join(map(str, unmatched[:10])) + ", …" * (len(unmatched) > 10)
        _print_message(f"{file}: rows that name no recording: {rows}")
    if missing_count := len(archive.recordings) - len(metadata):
        _print_message(f"{file}: recordings without a row: {missing_count}")
    return metadata


def _print_plan(state: BatchState) -> None:
    for name, message in state.errors.items():
        _print_message(f"{name}: {message}")
    finished_count = list(state.statuses.values()).count(DONE)
    _print_message(f"Finished earlier: {finished_count}. To analyse: {len(state.pending)}.")
    if state.outdated_count:
        _print_message(f"Kept from another model: {state.outdated_count}. --reanalyse redoes them.")


def _run_tasks(
    state: BatchState,
    options: AnalysisOptions,
    cluster: DaskExecutor | None,
    root: Path,
    job_count: int,
) -> None:
    tasks, sizes = [], {}
    for name, (metadata, file_stats) in state.pending.items():
        tasks.append(BatchTask(state.recordings[name], metadata, options))
        sizes[name] = max(sum(size for size, _ in file_stats), 1)
    reported_bytes = dict.fromkeys(sizes, 0)

    def update_progress(name: str, fraction: float) -> None:
        with bar.get_lock():
            before, reported_bytes[name] = reported_bytes[name], round(fraction * sizes[name])
            bar.update(reported_bytes[name] - before)

    if cluster:
        if not cluster.client.nthreads():
            _print_message("The scheduler has no workers yet; waiting for one.")
        outcomes = cluster.run_tasks(tasks, WorkerRequirements(__version__, state.model, root))
    else:
        Segmenter(options.model, options.backend)  # An invalid model would fail every recording.
        outcomes = run_locally(tasks, job_count, state.results.scratch_directory, update_progress)
    bar = tqdm(
        desc=f"0 of {len(tasks)}",
        total=sum(sizes.values()),
        bar_format=PROGRESS_FORMAT,
        mininterval=0.5 if sys.stderr.isatty() else 60,  # Keep log files short.
        smoothing=0,
    )
    with bar, closing(outcomes):
        for count, outcome in enumerate(outcomes, start=1):
            state.record_outcome(outcome)
            if outcome.name in state.errors:
                _print_message(f"{outcome.name}: {state.errors[outcome.name]}")
            elif SEVERAL_OPERATIONS_NOTICE.encode() in outcome.files.get(RESULT_FILE, b""):
                _print_message(f"{outcome.name}: {SEVERAL_OPERATIONS_NOTICE}")
            bar.set_description_str(f"{count} of {len(tasks)}", refresh=False)
            update_progress(outcome.name, 1)


def _import_results(state: BatchState, data_directory: Path) -> int:
    """Return the number of cases that the unit rejected."""
    store, new_count, rejected_count = Store(data_directory), 0, 0
    names = [name for name in state.recordings if state.statuses[name] == DONE]
    for name in tqdm(names, desc="Importing", unit=" cases", disable=None):
        try:
            new_count += import_batch_case(state.results, state.recordings[name], store)
            if conflicts := sync_metadata(state.results, name, store):
                _print_message(f"{name}: the unit has another {', '.join(conflicts)}, and keeps it")
        except UnitFullError:
            raise
        except (InputError, FileNotFoundError) as error:
            rejected_count += 1
            _print_message(f"{name}: not imported: {describe_error(error)}")
    earlier_count = len(names) - new_count - rejected_count
    print(f"Imported: {new_count}. Imported earlier: {earlier_count}. Refused: {rejected_count}.")
    if new_count:
        serve = f"phacobox serve --data {quote(str(data_directory))} --source none"
        print(f"The service prepares their video, and shows them. If none is running: {serve}")
    return rejected_count

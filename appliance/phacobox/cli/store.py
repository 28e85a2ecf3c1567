"""`phacobox store`: import, edit, back up, restore, delete and rebuild."""

import getpass
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from datetime import datetime
from functools import partial

from tqdm import tqdm

from phacobox.admin.audit_log import CONSOLE_ACTOR, AuditLog
from phacobox.backup.create import BackupOutcome, create_backup
from phacobox.backup.deleted_cases import purge_deleted_cases
from phacobox.backup.repository import KEY_FILE
from phacobox.backup.restore import restore_backup
from phacobox.cases.editing import convert_footage_to_case, merge_cases, split_case
from phacobox.cases.importer import DuplicateRecordingError, import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.cli.arguments.appliance import PASSPHRASE_VARIABLE
from phacobox.config.loader import load_config
from phacobox.errors import InputError
from phacobox.storage.annotations import CaseAnnotations
from phacobox.storage.case import validate_date
from phacobox.storage.person_names import clean_name, clean_reference
from phacobox.storage.store import Store
from phacobox.util.files import lock_directory
from phacobox.util.privileges import switch_to_owner

UNAUDITED_ACTIONS = ("delete", "purge", "rebuild", "backup")  # They disclose nothing.
_show_progress = partial(tqdm, unit="case", disable=None, leave=False)


def run(arguments: Namespace) -> None:
    if "passphrase_file" in arguments:  # Before dropping privileges, since only root may read it.
        is_new = arguments.action == "backup" and not (arguments.folder / KEY_FILE).exists()
        arguments.passphrase = _read_passphrase(arguments, confirm=is_new)
        os.nice(10)
    switch_to_owner(arguments.data)
    try:
        store = Store(arguments.data, create=arguments.action in ("import", "restore"))
        store.recover_transactions()
        if arguments.action not in UNAUDITED_ACTIONS:
            AuditLog(store).require_writable()
        ACTIONS[arguments.action](store, arguments)
    except PermissionError as error:
        cause = "this command runs as the data directory's owner, who has no access"
        raise InputError(f"{error.filename}: {cause}") from error


def _import_recording(store: Store, arguments: Namespace) -> None:
    try:
        date = validate_date(datetime.fromisoformat(arguments.date)) if arguments.date else None
    except ValueError as error:
        raise InputError(f"--date {arguments.date}: expected a date such as 2026-03-31") from error
    surgeon, patient = clean_name(arguments.surgeon), clean_reference(arguments.patient)
    annotations, results = CaseAnnotations(surgeon=surgeon, patient=patient), arguments.results
    try:
        id = import_recording(
            store, arguments.videos, annotations, started_at=date, results=results
        )
    except DuplicateRecordingError as duplicate:
        if _is_served(store) or not duplicate.unfinished_ids:
            raise
        _record_event(store, "resumed an import", duplicate.case_id)
        _finish_cases(store, *duplicate.unfinished_ids)
    else:
        _record_event(store, "imported", id)
        _finish_cases(store, id)


def _create_backup(store: Store, arguments: Namespace) -> None:
    directory, passphrase = arguments.folder, arguments.passphrase
    outcome = create_backup(store, directory, passphrase, _show_progress, start_new=arguments.new)
    _record_event(store, "made a backup")
    _print_outcome(
        outcome, f"The backup holds {outcome.case_count} cases of this unit: {directory}"
    )


def _restore_backup(store: Store, arguments: Namespace) -> None:
    directory, passphrase = arguments.folder, arguments.passphrase
    outcome = restore_backup(store, directory, passphrase, arguments.case, _show_progress)
    _record_event(store, "restored a backup")
    skipped = f"{outcome.skipped_count} were here or were deleted"
    _print_outcome(outcome, f"Restored {outcome.case_count} cases; {skipped}")


def _purge_backup(store: Store, arguments: Namespace) -> None:
    for case_id in purge_deleted_cases(store, arguments.folder, arguments.case):
        _record_event(store, "purged from a backup", case_id)
        print(f"Purged {case_id}")


def _delete_cases(store: Store, arguments: Namespace) -> None:
    for directory in [store.get_case_directory(id) for id in dict.fromkeys(arguments.ids)]:
        store.delete_case(directory.id)
        _record_event(store, "deleted", directory.id)
        print(f"Deleted {directory.id}")


def _split_case(store: Store, arguments: Namespace) -> None:
    first_id, second_id = split_case(store, arguments.id, arguments.at_s)
    _record_event(store, "split", arguments.id, f"into {first_id} and {second_id}")
    _finish_cases(store, first_id, second_id)


def _merge_cases(store: Store, arguments: Namespace) -> None:
    merged_id = merge_cases(store, *arguments.ids)
    _record_event(store, "merged", merged_id, f"from {' and '.join(arguments.ids)}")
    _finish_cases(store, merged_id)


def _make_case(store: Store, arguments: Namespace) -> None:
    convert_footage_to_case(store, arguments.id)
    _record_event(store, "made footage into a case", arguments.id)
    _finish_cases(store, arguments.id)


def _rebuild_index(store: Store, arguments: Namespace) -> None:
    store.index.rebuild()
    print(f"The index lists {store.count_cases().cases} cases")
    if damaged_ids := store.find_case_ids("kind = 'damaged'"):
        directories = ", ".join(str(store.cases_directory / id) for id in damaged_ids)
        raise InputError(f"{directories}: unreadable, and left unchanged")


def _finish_cases(store: Store, *case_ids: str) -> None:
    """Print the ids, and run their jobs unless a service will."""
    print(*case_ids, sep="\n", flush=True)
    if _is_served(store):
        print("The running service will finish the work.", file=sys.stderr)
        return
    runner = JobRunner(store, load_config(store.data_directory).config)
    for case_id in case_ids:
        for new_id in runner.run_pending_jobs(case_id):
            print(new_id, flush=True)


def _is_served(store: Store) -> bool:
    """The lock is not kept: the service must be able to start, and jobs are idempotent."""
    try:
        with lock_directory(store.segment_buffer.directory, wait=False):
            return False
    except BlockingIOError:
        return True


def _record_event(store: Store, action: str, case_id: str = "", detail: str = "") -> None:
    AuditLog(store).record_event(CONSOLE_ACTOR, action, case_id, detail, required=False)


def _read_passphrase(arguments: Namespace, confirm: bool) -> str:
    if file := arguments.passphrase_file:
        try:
            return str(file.read_text(encoding="utf-8-sig")).rstrip("\r\n")
        except UnicodeError as error:
            raise InputError(f"{file}: not text in UTF-8") from error
    if passphrase := os.environ.get(PASSPHRASE_VARIABLE):
        return passphrase
    if not sys.stdin.isatty():
        raise InputError(f"give the passphrase by --passphrase-file or ${PASSPHRASE_VARIABLE}")
    passphrase = getpass.getpass("Passphrase: ")
    if confirm and getpass.getpass("Again: ") != passphrase:
        raise InputError("the two passphrases differ")
    return passphrase


def _print_outcome(outcome: BackupOutcome, summary: str) -> None:
    print(summary, *outcome.notes, sep="\n")
    if outcome.errors:
        raise InputError("; ".join(outcome.errors))


ACTIONS: dict[str, Callable[[Store, Namespace], None]] = {
    "import": _import_recording,
    "backup": _create_backup,
    "restore": _restore_backup,
    "purge": _purge_backup,
    "delete": _delete_cases,
    "split": _split_case,
    "merge": _merge_cases,
    "make-case": _make_case,
    "rebuild": _rebuild_index,
}

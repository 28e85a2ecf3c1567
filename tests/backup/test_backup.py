import shutil
import time
from datetime import date

import pytest
from tests.storage.fixtures import (  # noqa: F401
    PASSPHRASE,
    analysed_fixture,
    cached_scrypt_fixture,
    interrupt_each_write,
    limit_file_size,
    read_files,
    run_jobs,
)

from phacobox.admin.audit_log import AuditLog
from phacobox.backup import destination
from phacobox.backup.create import create_backup
from phacobox.backup.repository import BackupRepository
from phacobox.backup.restore import restore_backup
from phacobox.cases.retention import remove_video
from phacobox.config.loader import load_config, save_config, update_snapshot
from phacobox.config.privacy import FormerRegion
from phacobox.errors import InputError
from phacobox.storage.case import Case
from phacobox.storage.retention_clock import CLOCK_FILE, DAY_S, RetentionClock
from phacobox.storage.store import Store

pytestmark = pytest.mark.usefixtures("cached_scrypt")


@pytest.fixture
def store(analysed, monkeypatch):
    monkeypatch.setenv("PHACOBOX_PASSPHRASE", PASSPHRASE)
    monkeypatch.setattr("os.nice", lambda increment: 0)
    return analysed[0]


@pytest.fixture
def case_id(analysed):
    return analysed[1]


@pytest.fixture
def backup(store, case_id, tmp_path):
    with store.edit_annotations(case_id) as annotations:
        annotations.patient = "Ada Patient"
    (store.site_directory / "accounts.txt").write_text("Ada Teacher")
    (store.private_directory / "tls.pem").write_text("key")
    settings = {"capture": {"device": "/dev/video7"}, "retention": {"rule": "by_age"}}
    save_config(store.data_directory, settings)
    create_backup(store, tmp_path / "usb", PASSPHRASE)
    return tmp_path / "usb"


@pytest.fixture
def other(tmp_path):
    return Store(tmp_path / "other")


def find_encrypted_file(backup, case_id, path):
    manifest = BackupRepository(backup, PASSPHRASE).read_manifest(f"cases/{case_id}")
    return backup / "cases" / case_id / manifest.files.get(path, path)


def truncate(file):
    file.write_bytes(file.read_bytes()[:-1])


def test_restore_copies_everything_except_keys_and_the_device(
    store, case_id, backup, other, tmp_path, run_cli
):
    for content in read_files(backup).values():
        assert content.startswith(b"age-encryption.org") and b"Ada" not in content
    (tmp_path / "words").write_text(f"{PASSPHRASE}\r\n")
    command = "store", "restore", backup, "--data", other.data_directory, "--passphrase-file"
    assert run_cli(*command, tmp_path / "words")[0] == 0
    with other.edit_case(case_id) as case:  # Each unit has its own clock.
        case.stored_at_s = store.get_case_directory(case_id).load_case().stored_at_s
    assert read_files(other.cases_directory) == read_files(store.cases_directory)
    assert [(row["id"], row["patient"]) for row in other.list_cases()] == [(case_id, "Ada Patient")]
    assert (other.site_directory / "accounts.txt").exists()
    assert not {"tls.pem", "unit-id"} & read_files(other.private_directory).keys()
    config = load_config(other.data_directory).config
    assert (config.capture.device, config.retention.rule) == ("none", "by_age")


@pytest.mark.parametrize(("device", "expected"), [("none", "none"), ("/dev/video7", "auto")])
def test_restore_never_enables_capture(store, backup, other, device, expected):
    save_config(store.data_directory, {"capture": {"device": device}})
    create_backup(store, backup, PASSPHRASE)
    update_snapshot(other.data_directory)
    restore_backup(other, backup, PASSPHRASE)
    assert load_config(other.data_directory).config.capture.device == expected


def test_restore_overwrites_nothing_and_applies_no_rule_to_other_cases(backup, other):
    other.add_case(Case())
    (other.site_directory / "accounts.txt").write_text("ours")
    (aside := other.data_directory / "restored" / "site").mkdir(parents=True)
    (aside / "accounts.txt").write_text("from an earlier restore")
    outcome = restore_backup(other, backup, PASSPHRASE)
    device_note, conflict_note = outcome.notes
    assert len(other.list_cases()) == 2
    assert 'device is now "none"' in device_note and "accounts.txt" in conflict_note
    assert (other.site_directory / "accounts.txt").read_text() == "ours"
    assert load_config(other.data_directory).config.retention.rule == "unset"
    assert restore_backup(other, backup, PASSPHRASE).skipped_count == 1
    assert sorted(read_files(aside).values()) == [b"Ada Teacher", b"from an earlier restore"]


def test_replacement_unit_continues_the_backup(store, case_id, backup, other, tmp_path):
    (other.site_directory / "accounts.txt").write_text("ours")
    with pytest.raises(InputError, match="another unit"):
        create_backup(other, backup, PASSPHRASE)
    restore_backup(other, backup, PASSPHRASE)
    video = find_encrypted_file(backup, case_id, "video.mp4")
    content = video.read_bytes()
    assert not create_backup(other, backup, PASSPHRASE).errors
    assert video.read_bytes() == content  # It was not encrypted again.
    with pytest.raises(InputError, match="another unit"):
        create_backup(store, backup, PASSPHRASE)
    restore_backup(third := Store(tmp_path / "third"), backup, PASSPHRASE)
    assert {b"ours", b"Ada Teacher"} <= set(read_files(third.data_directory).values())


def test_backup_that_changed_since_the_restore_is_not_taken_over(store, backup, other):
    restore_backup(other, backup, PASSPHRASE)
    AuditLog(store).record_event("Teacher", "signed in")
    create_backup(store, backup, PASSPHRASE)
    with pytest.raises(InputError, match="another unit"):
        create_backup(other, backup, PASSPHRASE)


def test_restore_merges_blanked_regions(store, backup, other):
    restored, local = (0.0, 0.0, 0.3, 0.1), (0.5, 0.9, 0.5, 0.1)
    former = FormerRegion(region=(0, 0.9, 0.2, 0.1), until=date(2026, 5, 1))
    privacy = {"blank_regions": [restored], "former_regions": [former]}
    save_config(store.data_directory, {"privacy": privacy})
    create_backup(store, backup, PASSPHRASE)
    save_config(other.data_directory, {"privacy": {"blank_regions": [local]}})
    assert restore_backup(other, backup, PASSPHRASE).case_count == 1
    privacy = load_config(other.data_directory).config.privacy
    assert (privacy.blank_regions, privacy.former_regions) == ([local, restored], [former])


def test_unchanged_case_is_not_rewritten_and_still_ages(store, backup, other):
    before = read_files(backup / "cases")
    RetentionClock(elapsed_s=1000).save(store.data_directory / CLOCK_FILE)
    AuditLog(store).record_event("Teacher", "signed in")
    create_backup(store, backup, PASSPHRASE)
    assert read_files(backup / "cases") == before
    AuditLog(store).record_event("Teacher", "signed out")
    assert not restore_backup(store, backup, PASSPHRASE).notes
    restore_backup(other, backup, PASSPHRASE)
    assert other.list_cases()[0]["stored_at_s"] == pytest.approx(-1000, abs=1)


def test_grace_period_of_an_unstarred_case_moves_to_the_new_clock(store, case_id, backup, other):
    for starred in (True, False):
        with store.edit_annotations(case_id) as annotations:
            annotations.starred = starred
    create_backup(store, backup, PASSPHRASE)
    RetentionClock(elapsed_s=100 * DAY_S).save(other.data_directory / CLOCK_FILE)
    restore_backup(other, backup, PASSPHRASE)
    case = other.get_case_directory(case_id).load_case()
    assert case.retained_until_s == pytest.approx(107 * DAY_S, abs=60)


def test_second_backup_copies_only_changed_files(store, case_id, backup):
    before = read_files(backup / "cases")
    with store.edit_annotations(case_id) as annotations:
        annotations.starred = True
    create_backup(store, backup, PASSPHRASE)
    after = read_files(backup / "cases")
    assert len(after) == len(before) and len(after.items() - before.items()) == 2


def test_backup_on_the_data_disk_warns_and_leaves_free_space(store, backup, monkeypatch):
    assert "same disk" in create_backup(store, backup, PASSPHRASE).notes[0]
    monkeypatch.setattr(Store, "get_free_bytes", lambda self: 10**6)
    with pytest.raises(InputError, match="kept for new cases"):
        create_backup(store, backup.with_name("second"), PASSPHRASE)


@pytest.mark.parametrize("is_served", [False, True])
def test_deleted_case_is_restorable_by_id_for_30_days(
    store, case_id, backup, other, monkeypatch, is_served
):
    def back_up_after(days, clock_days):
        monkeypatch.setattr(time, "time", lambda: start_s + days * DAY_S)
        if is_served:
            RetentionClock(elapsed_s=clock_days * DAY_S).save(store.data_directory / CLOCK_FILE)
        create_backup(store, backup, PASSPHRASE)
        return any(case_id in path for path in read_files(backup))

    start_s = time.time()
    store.delete_case(case_id)
    assert back_up_after(0, 0) and back_up_after(29, 29)
    for unit in (store, other):
        assert restore_backup(unit, backup, PASSPHRASE).case_count == 0
    assert restore_backup(other, backup, PASSPHRASE, only=[case_id]).case_count == 1
    assert other.get_case_directory(case_id).find_video()
    if is_served:
        assert back_up_after(9999, 29)  # The date has jumped.
    assert not back_up_after(31, 31)


def test_case_restored_within_the_grace_period_stays_in_the_backup(store, case_id, backup, other):
    store.delete_case(case_id)
    create_backup(store, backup, PASSPHRASE)
    restore_backup(store, backup, PASSPHRASE, only=[case_id])
    create_backup(store, backup, PASSPHRASE)
    assert not read_files(backup / "deleted")
    assert restore_backup(other, backup, PASSPHRASE).case_count == 1


def test_purge_erases_only_deleted_cases(store, case_id, backup, run_cli):
    command = "store", "purge", backup, "--data", store.data_directory
    status, _, error = run_cli(*command, "--case", case_id)
    assert status == 2 and "no deleted case" in error and run_cli(*command, "--all")[:2] == (0, "")
    store.delete_case(case_id)
    assert run_cli(*command, "--case", case_id)[0] == 0
    assert not any(case_id in path for path in read_files(backup))


@pytest.mark.parametrize("configured_by", ["fstab", "systemd"])
def test_unmounted_mount_point_is_refused(store, tmp_path, monkeypatch, run_cli, configured_by):
    (mount_point := tmp_path / "usb disk").mkdir()
    line = "/dev/sdb1 {} ext4 nofail 0 2\n".format(str(mount_point).replace(" ", r"\040"))
    (tmp_path / "fstab").write_text(line if configured_by == "fstab" else f"# {line}")
    if configured_by == "systemd":
        (tmp_path / "usb.mount").write_text(f"[Mount]\nWhere={mount_point}\n")
    monkeypatch.setattr(destination, "FSTAB_FILE", tmp_path / "fstab")
    monkeypatch.setattr(destination, "SYSTEMD_UNIT_DIRECTORY", tmp_path)
    command = "store", "backup", mount_point / "theatre", "--data", store.data_directory
    status, _, error = run_cli(*command)
    assert status == 2 and "not mounted" in error and not list(mount_point.iterdir())
    (tmp_path / "mounts").write_text(line)
    monkeypatch.setattr(destination, "MOUNTS_FILE", tmp_path / "mounts")
    assert run_cli(*command)[0] == 0


def test_vanished_backup_is_replaced_only_on_request(store, backup, run_cli):
    shutil.rmtree(backup)
    command = "store", "backup", backup, "--data", store.data_directory
    status, _, error = run_cli(*command)
    assert status == 2 and "--new" in error and not backup.exists()
    assert run_cli(*command, "--new")[0] == 0


def test_lost_case_stays_in_the_backup(store, case_id, backup, tmp_path):
    store.get_case_directory(case_id).path.rename(tmp_path / "lost")
    create_backup(store, backup, PASSPHRASE)
    assert restore_backup(store, backup, PASSPHRASE).case_count == 1


def test_lost_annotations_stay_in_the_backup(store, case_id, backup, other):
    (store.get_case_directory(case_id).path / "entered.json").unlink()
    create_backup(store, backup, PASSPHRASE)
    restore_backup(other, backup, PASSPHRASE)
    assert other.list_cases()[0]["patient"] == "Ada Patient"


@pytest.mark.parametrize("name", ["video.mp4", "case.json", "entered.json"])
def test_damaged_case_is_repaired_and_keeps_newer_files(store, case_id, backup, name):
    with store.edit_annotations(case_id) as annotations:
        annotations.starred = True
    directory = store.get_case_directory(case_id)
    file = directory.path / name
    file.unlink() if name == "video.mp4" else file.write_text("{")
    assert create_backup(store, backup, PASSPHRASE).errors
    assert restore_backup(store, backup, PASSPHRASE).case_count == 1
    assert directory.find_video() and store.list_cases()[0]["patient"] == "Ada Patient"
    assert directory.load_annotations().starred == (name != "entered.json")


def test_video_removed_by_retention_stays_in_the_backup(store, case_id, backup):
    remove_video(store, case_id)
    create_backup(store, backup, PASSPHRASE)
    assert restore_backup(store, backup, PASSPHRASE).case_count == 0
    assert restore_backup(store, backup, PASSPHRASE, only=[case_id]).case_count == 1
    assert store.get_case_directory(case_id).find_video()
    assert not store.list_cases()[0]["video_removed"]


def test_damaged_manifest_does_not_delete_the_only_copy_of_a_video(store, case_id, backup):
    video = find_encrypted_file(backup, case_id, "video.mp4")
    remove_video(store, case_id)
    truncate(video.with_name("contents.age"))
    for _ in range(2):
        create_backup(store, backup, PASSPHRASE)
    assert video.exists()


@pytest.mark.parametrize("missing_bytes", [100, 8000, 20000])
def test_write_that_fails_near_the_end_of_a_file_fails_the_backup(
    store, case_id, backup, other, missing_bytes
):
    video = find_encrypted_file(backup, case_id, "video.mp4")
    size_bytes = video.stat().st_size
    video.unlink()
    with pytest.raises(OSError, match="too large") as raised:  # noqa: SIM117
        with limit_file_size(size_bytes - 200 - missing_bytes):  # The header's length varies.
            create_backup(store, backup, PASSPHRASE)
    assert raised.value.filename == str(video) and not video.exists()
    create_backup(store, backup, PASSPHRASE)
    assert not restore_backup(other, backup, PASSPHRASE).errors


@pytest.mark.parametrize("damage", [truncate, lambda file: file.unlink()])
@pytest.mark.parametrize("path", ["video.mp4", "contents.age", "../../unit/contents.age"])
def test_next_backup_repairs_a_damaged_file(store, case_id, backup, other, path, damage):
    damage(find_encrypted_file(backup, case_id, path))
    assert not create_backup(store, backup, PASSPHRASE).errors
    assert not restore_backup(other, backup, PASSPHRASE).errors
    restored, original = (unit.get_case_directory(case_id).find_video() for unit in (other, store))
    assert restored.read_bytes() == original.read_bytes()


@pytest.mark.parametrize("path", ["video.mp4", "case.json", "result.json"])
def test_restore_returns_the_intact_files(store, case_id, backup, other, path):
    truncate(find_encrypted_file(backup, case_id, path))
    (error,) = restore_backup(other, backup, PASSPHRASE).errors
    assert "damaged" in error and path in error
    (directory,) = run_jobs(other, case_id)
    assert directory.load_annotations().patient == "Ada Patient" and directory.load_result()
    assert bool(directory.find_video()) == (path != "video.mp4") and not directory.has_lost_video()


def test_failed_write_during_restore_names_the_destination(backup, other):
    other.list_cases()
    with pytest.raises(OSError, match="too large") as raised, limit_file_size(40000):
        restore_backup(other, backup, PASSPHRASE)
    assert raised.value.filename.startswith(str(other.data_directory))


@pytest.mark.parametrize("fault", ["kill", "error"])
def test_interrupted_backup_stays_restorable_and_is_completed(
    store, case_id, backup, tmp_path, tmp_path_factory, fault
):
    def back_up():
        return create_backup(Store(store.data_directory), backup, PASSPHRASE)

    def restore_patient():
        target = Store(tmp_path_factory.mktemp("target"))
        assert not restore_backup(target, backup, PASSPHRASE).errors
        return target.get_case_directory(case_id).load_annotations().patient

    with store.edit_annotations(case_id) as annotations:
        annotations.patient = "Grace Patient"
    for _ in interrupt_each_write(tmp_path, back_up, fault):
        assert restore_patient() in ("Ada Patient", "Grace Patient")
        assert not back_up().errors and not list(backup.rglob(".*"))
        store.delete_case(case_id)
        assert not any(b"Grace" in content for content in read_files(store.data_directory).values())
    assert restore_patient() == "Grace Patient"


def test_interrupted_restore_is_completed(store, case_id, backup, other):
    def restore():
        return restore_backup(Store(other.data_directory), backup, PASSPHRASE)

    expected = read_files(store.cases_directory).keys()
    for _ in interrupt_each_write(other.data_directory, restore, "kill"):
        assert not restore().errors and read_files(other.cases_directory).keys() == expected
        assert (other.site_directory / "accounts.txt").exists()


def test_wrong_passphrase_is_reported(backup, other):
    with pytest.raises(InputError, match="passphrase is wrong"):
        restore_backup(other, backup, "another passphrase")


def test_weak_passphrase_or_unsuitable_directory_is_refused(store, tmp_path):
    for directory, passphrase in (
        (tmp_path / "usb", "short"),
        (tmp_path, PASSPHRASE),
        (tmp_path / "not mounted" / "usb", PASSPHRASE),
        (store.data_directory / "b", PASSPHRASE),
    ):
        with pytest.raises(InputError):
            create_backup(store, directory, passphrase)

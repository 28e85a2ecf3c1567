import errno
import os

import pytest
from tests.storage.fixtures import limit_file_size

from phacobox.admin import audit_log


def search(site, text, **parameters):
    """Return the page's table body."""
    page = site["Teacher"].get_text("/settings/audit", query_string={"search": text, **parameters})
    return page.partition("<tbody>")[2]


def test_log_has_disk_space_reserved_beyond_its_end(site):
    site.context.audit.record_event("Teacher", "viewed")
    stat = site.context.audit.file.stat()
    assert stat.st_size < 1000 and stat.st_blocks * 512 >= audit_log.RESERVED_BYTES


def test_log_is_written_when_the_reserve_cannot_grow(site, monkeypatch):
    def allocate(descriptor, offset, byte_count):
        if byte_count > audit_log.MAX_EVENT_BYTES:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(audit_log, "_allocate", allocate)
    site["Teacher"].get_text(f"/cases/{site.add_case()}")
    assert site.list_events()[-1].action == "viewed"


def test_partial_write_is_an_error(site):
    log = site.context.audit
    with pytest.raises(audit_log.AuditLogError, match="too large"), limit_file_size(20):
        log.record_event("Teacher", "viewed")
    log.record_event("Teacher", "rated")
    assert [event.action for event in site.list_events()] == ["rated"]


def test_unwritable_log_refuses_all_but_deletion_and_live_commands(site, service, run_cli):
    case_id, other_id, teacher = site.add_case(), site.add_case(), site["Teacher"]
    token = teacher.create_token("cases")
    site.context.audit.file.unlink()
    site.context.audit.file.mkdir()
    url, data = f"/cases/{case_id}", ("--data", site.store.data_directory)
    for path in (url, url, f"{url}/video", f"{url}/report", "/api/v1/cases"):
        assert teacher.get(path, headers=token).status_code == 507, path
    assert "audit log" in teacher.post_rejected("/cases/metrics.csv", 507)
    teacher.post_rejected(f"{url}/comments", 507, comment="Text", at="0")
    assert not site.load_annotations(case_id).comments
    assert run_cli("store", "split", *data, case_id, 5)[0] == 2
    teacher.post_form("/live/command", command="skip")
    teacher.post_form(f"{url}/delete")
    assert run_cli("store", "delete", *data, other_id)[0] == 0
    assert service.commands == ["skip"] and not site.store.list_cases()


def test_search_matches_values_in_any_case_and_no_keys(site):
    site.context.audit.record_event("Ünal", "exported a clip", detail="code AB12")
    for text in ("üNAL", "EXPORTED A", "ab12"):
        assert "Exported a clip" in search(site, text)
    for key in ("case_id", "address", "format"):
        assert "Nothing matches" in search(site, key)


def test_search_pages_through_several_blocks(site, monkeypatch):
    monkeypatch.setattr(audit_log, "SEARCH_BLOCK_BYTES", 300)
    for number in range(30):
        site.context.audit.record_event("B" if number % 7 else 'A "Q"', "rated", detail=str(number))
    numbers, before = [], None
    while before != 0:
        events, before = site.context.audit.find_events(2, 'a "q', before)
        numbers += [int(event.detail) for event in events]
    assert numbers == [28, 21, 14, 7, 0]


def test_search_resolves_a_patient_or_date_through_splits(site):
    case_id, other_id = site.add_case(patient="MRN 77"), site.add_case(patient="MRN 78")
    for id in (case_id, other_id):
        site.context.audit.record_event("Trainee", "commented", id)
    site["Teacher"].post_form(f"/cases/{case_id}/split", at="20")
    first_id = site.store.list_cases()[0]["id"]
    assert f"/settings/audit?search={first_id}" in site["Teacher"].get_text(f"/cases/{first_id}")
    for text in ("mrn 77", "2026-03-02", "2 Mar 2026", first_id):
        rows = search(site, text)
        assert rows.count("Commented") == 1 and case_id in rows and other_id not in rows

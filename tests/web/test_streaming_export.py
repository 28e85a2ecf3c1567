from phacobox.storage.case_directory import CaseDirectory


def test_csv_of_every_value_reads_each_case_only_when_it_is_sent(site, monkeypatch):
    case_ids, read_ids = [site.add_case() for _ in range(3)], []
    teacher, load_result = site["Teacher"], CaseDirectory.load_result
    monkeypatch.setattr(
        CaseDirectory, "load_result", lambda self: read_ids.append(self.id) or load_result(self)
    )
    with teacher.post_form("/cases/metrics.csv", None, tidy="yes") as response:
        chunks = response.iter_encoded()
        assert next(chunks).startswith(b"case,") and not read_ids
        assert next(chunks).startswith(case_ids[0].encode()) and read_ids == case_ids[:1]

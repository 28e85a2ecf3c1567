"""Times the web pages, and the commands whose work grows with the number of cases.

python -m tools.site.timings WORK_DIR [--cases 5000]

Pages are the median of several requests over HTTP, as the slower of teacher and trainee. Commands
are whole processes. What is made under WORK_DIR is used again by the next run.
"""

import argparse
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median

import openpyxl

from phacobox.cli.demo_site import add_accounts
from phacobox.cohort.loader import RECEIPT_FILE
from phacobox.iol.quantities import CORE_QUANTITIES
from phacobox.iol.simulation import simulate_eyes
from phacobox.storage.store import Store
from phacobox.tables import write_csv
from tools.site.seed_data import create_analysed_case, seed_batch, seed_store
from tools.site.web_client import WebClient, run_phacobox, run_server

REPEATS, EYES_PER_CASE = 5, 20
PAGES = {
    "`/cases`": "/cases",
    "`/cases`, searched": "/cases?surgeon=Trainee&patient=p-0004",
    "`/cases/<id>`": "/cases/{id}",
    "`/cases/<id>/marks`": "/cases/{id}/marks?window=1",
    "`/cases/<id>/compare`": "/cases/{id}/compare",
    "`/cases/<id>/report`": "/cases/{id}/report",
    "`/progress`": "/progress?surgeon=Trainee",
    "`/live`": "/live",
    "`/lens`": "/lens",
}
TEACHER_PAGES = {
    "`/progress`, all surgeons": "/progress",
    "`/labels`": "/labels",
    "`/settings`": "/settings",
    "`/settings/users`": "/settings/users",
    "`/settings/tracking-model`": "/settings/tracking-model",
    "`/settings/audit`, searched": "/settings/audit?search=absent",
}

Rows = Iterator[tuple[str, float]]


def measure_timings(work: Path, cases: int) -> Rows:
    """Yield (label, seconds). The labels do not depend on `cases`."""
    video, results = create_analysed_case(work)
    root = work / f"{cases}-cases"
    backup = [root / "backup", "--data", root / "unit", "--passphrase-file", root / "passphrase"]
    if not (root / "ready").exists():
        shutil.rmtree(root, ignore_errors=True)
        seed_store(Store(root / "unit"), video, results, cases)
        seed_batch(root / "archive", root / "results", video, results, cases)
        _write_eyes(root, cases)
        (root / "passphrase").write_text("for timing only")
        run_phacobox("store", "backup", *backup)
        (root / "ready").touch()
    store = Store(root / "unit")
    yield from _measure_pages(store)
    data = f"--data={store.data_directory}"
    commands: dict[str, list[object]] = {
        "`cases --json`": ["cases", "--json", data],
        "`users`": ["users", data],
        "`store rebuild`": ["store", "rebuild", data],
        "`store backup`, nothing new": ["store", "backup", *backup],
        "`store restore`, nothing lost": ["store", "restore", *backup],
        "`batch`, all finished": ["batch", root / "archive", "--out", root / "results"],
        "`compare`": ["compare", root / "results", "--out", root / "compared"],
        f"`iol predict`, {EYES_PER_CASE} eyes a case": [
            "iol",
            "predict",
            root / "eyes.csv",
            "--out",
            root / "predicted.csv",
        ],
    }
    write_csv(root / "labels.csv", ["case", "prolapse"], ((n, "no") for n in range(cases)))
    commands["`evaluate`"] = ["evaluate", root / "labels.csv", root / "results"]
    for label, command in commands.items():
        yield label, _measure_seconds(partial(run_phacobox, *command))
    lens = "iol", "predict", root / "eyes.xlsx", "--out", root / "predicted.csv"
    yield "`iol predict`, the same from XLSX", _measure_seconds(partial(run_phacobox, *lens))
    lens = "iol", "fit", root / "operated.csv", "--out", root / "fit"
    yield "`iol fit`, 250 eyes a case, up to 2,500", _measure_seconds(partial(run_phacobox, *lens))
    (root / "results" / "0.mp4" / RECEIPT_FILE).unlink()
    batch = *commands["`batch`, all finished"], "--sam=off", "--vlm=off"
    yield (
        "`batch`, one new minute of 360p at 10 fps",
        _measure_seconds(partial(run_phacobox, *batch)),
    )
    start_s = time.perf_counter()
    case_id = run_phacobox("store", "import", video, "--results", results, data).strip()
    yield "`store import --results`, one minute of video", time.perf_counter() - start_s
    ids = case_id.split()
    for action, more in (("split", [30]), ("merge", []), ("delete", [])):
        start_s = time.perf_counter()
        ids = run_phacobox("store", action, *ids, *more, data).split()
        yield f"`store {action}`", time.perf_counter() - start_s


def _write_eyes(root: Path, cases: int) -> None:
    write_csv(
        root / "operated.csv", *simulate_eyes(min(250 * cases, 2500), "curved", 100).to_table()
    )
    header, rows = simulate_eyes(EYES_PER_CASE * cases, seed=100).to_table()
    column_indices = [header.index(name) for name in ("eye", *CORE_QUANTITIES)]
    table = [[row[at] for at in column_indices] for row in (header, *rows)]
    write_csv(root / "eyes.csv", ["eye", *CORE_QUANTITIES], table[1:])
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in table:
        sheet.append(row)
    book.save(root / "eyes.xlsx")


def _measure_pages(store: Store) -> Rows:
    newest, password = store.list_cases()[-1]["id"], add_accounts(store)
    with run_server(store.data_directory) as url:
        teacher, trainee = (WebClient(url, name, password) for name in ("Teacher", "Trainee"))
        for label, path in (PAGES | TEACHER_PAGES).items():
            clients = (teacher, trainee) if label in PAGES else (teacher,)
            requests = (partial(client.get, path.format(id=newest)) for client in clients)
            yield (
                label,
                max(median(_measure_seconds(get) for _ in range(REPEATS)) for get in requests),
            )
        export = partial(teacher.post, "/cases/metrics.csv", teacher.token)
        yield "Export of metrics as CSV", _measure_seconds(export)


def _measure_seconds(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    work()
    return time.perf_counter() - start_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path)
    parser.add_argument("--cases", type=int, default=5000)
    arguments = parser.parse_args()
    for label, seconds in measure_timings(arguments.work, arguments.cases):
        print(f"{label:48}{seconds:8.3f} s", flush=True)


if __name__ == "__main__":
    main()

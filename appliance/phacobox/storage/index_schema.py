"""The tables of the index. `index_rows` computes their contents."""

from sqlite_utils import Database

# Increment it when a table or a computed value changes: an index of any other version is rebuilt.
SCHEMA_VERSION = 5
# These metrics have columns, so that thousands of cases chart quickly. The rest are JSON.
CHARTED_METRICS = (
    "duration_s",
    "operating_s",
    "tip_path_mm",
    "idle_s",
    "instrument_insertions",
    "off_centre_mm",
    "tip_smoothness",
)
# The order of cases, for ORDER BY. Undated cases are the newest.
ORDER_KEYS = ("coalesce(started_at, '~')", "stored_at_s", "id")
OLDEST_FIRST = ", ".join(ORDER_KEYS)
NEWEST_FIRST = ", ".join(f"{key} DESC" for key in ORDER_KEYS)

# `kind` is the case's, or "damaged" if its directory is unreadable. `started_at` is ISO 8601, UTC.
# `busy` means running or with pending jobs. `whole` means a whole operation rather than a clip.
# `teacher_steps` is a digest of the steps, if a teacher saved them.
CASE_COLUMNS = {
    **dict.fromkeys(("id", "stamp", "kind", "origin", "state", "started_at", "run"), str),
    **dict.fromkeys(("fingerprint", "surgeon", "patient", "eye", "technique", "model"), str),
    **dict.fromkeys(("todo", "ready_jobs", "tracking_quality", "teacher_steps"), str),
    **dict.fromkeys(("stored_at_s", "retained_until_s", "duration_s"), float),
    **dict.fromkeys(("doubtful", "video_removed", "has_report", "busy", "simulated"), bool),
    **dict.fromkeys(("starred", "example", "deletable", "eye_seen", "whole"), bool),
    "doubtful_steps": bool,
    **dict.fromkeys(("job_priority", "flags_open", "flags_confirmed"), int),
}
CASE_INDEXES = (
    ["kind", "started_at"],
    ["kind", "deletable", "stored_at_s"],
    ["kind", "teacher_steps"],
    ["stored_at_s"],
    ["surgeon"],
    ["busy"],
    ["run", "started_at"],
    ["fingerprint"],
    ["teacher_steps"],
)
# Each also has `case_id`. `person` is a person key, empty if nobody or several did the step.
DETAIL_TABLES: dict[str, dict[str, type]] = {
    "case_people": {"person": str, "name": str, "operated": bool},
    "case_flags": {"person": str, "kind": str, "status": str},
    "case_steps": {"step": str, "person": str, **dict.fromkeys(CHARTED_METRICS, float)},
    "case_metrics": {"steps": str},
    "case_ratings": {"step": str, "rubric": str, "lowest": int, "highest": int, "mean": float},
}
# The status is polled every second, so counting cases must not scan them.
COUNT_TRIGGERS = (
    """CREATE TRIGGER count_insert AFTER INSERT ON cases BEGIN
        INSERT INTO case_counts VALUES (new.kind, 1) ON CONFLICT (kind) DO UPDATE SET n = n + 1;
    END""",
    """CREATE TRIGGER count_delete AFTER DELETE ON cases BEGIN
        UPDATE case_counts SET n = n - 1 WHERE kind = old.kind;
    END""",
)


def create_tables(database: Database) -> None:
    cases = database.create_table("cases", CASE_COLUMNS, pk="id")
    for columns in CASE_INDEXES:
        cases.create_index(columns)
    for name, column_types in DETAIL_TABLES.items():
        table = database.create_table(name, {"case_id": str, **column_types})
        table.create_index(["case_id", "step"] if "step" in column_types else ["case_id"])
    database.table("case_people").create_index(["person", "case_id"], unique=True)
    database.create_table("case_counts", {"kind": str, "n": int}, pk="kind")
    for trigger in COUNT_TRIGGERS:
        database.execute(trigger)

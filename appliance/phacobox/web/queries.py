"""The web interface's SQL. `query_cases` restricts `accessible_cases` to the current user's."""

import json
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta, timezone

from phacobox.constants import WHOLE_CASE
from phacobox.storage.index_schema import CHARTED_METRICS, NEWEST_FIRST, OLDEST_FIRST
from phacobox.storage.person_names import make_person_key
from phacobox.surgery.complications.kinds import COMPLICATION_TITLES
from phacobox.web import forms
from phacobox.web.auth.case_access import Permission, Row, query_cases
from phacobox.web.context import context, get_user

MAX_BASELINE_CASES, MAX_COMPARISON_CASES, MAX_MERGE_GAP_H = 20, 40, 6
THIS_CASE = "(coalesce(:started_at, '~'), :stored_at_s, :id)"
IS_COMPLETE_STEP = f"(whole OR step != '{WHOLE_CASE}')"  # A clip has no whole-case metrics.
IS_COUNTED = "kind = 'case' AND eye_seen"
IS_OPERATOR = "id IN (SELECT case_id FROM case_people WHERE person = :person AND operated)"
METRIC_COLUMNS = ", ".join(f"case_steps.{name}" for name in CHARTED_METRICS)

FILTER_NAMES = ("from", "to", "surgeon", "patient", "flag", "show")
FLAG_FILTERS = {"open": "To review", "confirmed": "Confirmed", **COMPLICATION_TITLES}
SHOW_FILTERS = {"starred": "Starred", "example": "Examples", "unassigned": "No surgeon"}
FOOTAGE_FILTER = {"footage": "Unassigned video"}
FILTER_CONDITIONS = {
    "from": "started_at >= :from",
    "to": "started_at < :to",
    "surgeon": "surgeon IS NOT NULL AND id IN "
    "(SELECT case_id FROM case_people WHERE person = :surgeon)",
    "patient": "instr(folded(patient), :patient)",
    "open": "flags_open",
    "confirmed": "flags_confirmed",
    "kind": "id IN (SELECT case_id FROM case_flags WHERE kind = :flag AND status != 'dismissed')",
    "starred": "starred",
    "example": "example",
    "unassigned": "surgeon = ''",
}


class CaseSearch:
    """The cases that match the request's FILTER_NAMES, for the list, its CSV and the API."""

    def __init__(self, permission: Permission) -> None:
        first, last = forms.get_datetime("from"), forms.get_datetime("to")
        flag = forms.get_choice("flag", ["", *FLAG_FILTERS])
        show = forms.get_choice("show", ["", *SHOW_FILTERS, *FOOTAGE_FILTER])
        values = {
            "from": first and _format_midnight(first.date()),
            "to": last and _format_midnight(last.date() + timedelta(days=1)),
            "surgeon": make_person_key(forms.get_text("surgeon")),
            "patient": make_person_key(forms.get_text("patient")),
        }
        active = [name for name, value in values.items() if value]
        active += ["kind" if flag in COMPLICATION_TITLES else flag, show]
        conditions = (sql for name, sql in FILTER_CONDITIONS.items() if name in active)
        self._source = " AND ".join(["accessible_cases WHERE kind = :kind", *conditions])
        self._values = values | {"flag": flag, "kind": "footage" if show == "footage" else "case"}
        self._permission = permission

    def count_cases(self) -> int:
        sql = f"SELECT count(*) AS count FROM {self._source}"
        return int(query_cases(self._permission, sql, **self._values)[0]["count"])

    def list_cases(self, limit: int = -1, offset: int = 0) -> list[Row]:
        sql = f"""SELECT * FROM {self._source}
            ORDER BY permission DESC, {NEWEST_FIRST} LIMIT :limit OFFSET :offset"""
        return query_cases(self._permission, sql, **self._values, limit=limit, offset=offset)


def _format_midnight(local_date: date) -> str:
    return datetime.combine(local_date, time()).astimezone(timezone.utc).isoformat()


def list_surgeons() -> list[str]:
    """Return the operators of the user's cases, and the clinicians with an enabled account."""
    sql = """SELECT person, min(name) AS name FROM case_people
        WHERE case_id IN (SELECT id FROM accessible_cases) GROUP BY person"""
    names = {row["person"]: row["name"] for row in query_cases(Permission.EDIT, sql)}
    for account in [*context.accounts.load_accounts().accounts, get_user()]:
        if account.role != "engineer" and not account.disabled:
            names[account.key] = account.name
    return [names[key] for key in sorted(names)]


def get_latest_case_date() -> date:
    """Return today, or the newest case's date if the clock was ever ahead."""
    latest = context.store.query("SELECT max(started_at) AS latest FROM cases")[0]["latest"]
    latest_date = datetime.fromisoformat(latest).astimezone().date() if latest else date.min
    return max(latest_date, date.today())


def get_step_metrics(case_ids: list[str]) -> dict[str, list[Row]]:
    sql = """SELECT id, steps FROM accessible_cases JOIN case_metrics ON case_id = id
        WHERE id IN (SELECT value FROM json_each(:ids))"""
    rows = query_cases(Permission.EDIT, sql, ids=json.dumps(case_ids))
    return {row["id"]: json.loads(row["steps"]) for row in rows}


def get_step_operators(case: Row) -> dict[str, str]:
    sql = f"""SELECT step, person FROM accessible_cases JOIN case_steps ON case_id = id
        WHERE id = :id AND {IS_COMPLETE_STEP}"""
    return {row["step"]: row["person"] for row in query_cases(Permission.EDIT, sql, **case)}


def list_baseline_steps(case: Row, person: str) -> list[Row]:
    """Return the steps of `person` in their last cases of the same technique before `case`."""
    sql = f"""SELECT case_steps.* FROM (
        SELECT id, whole FROM accessible_cases
        WHERE technique = :technique AND simulated = :simulated AND eye_seen AND {IS_OPERATOR}
            AND ({OLDEST_FIRST}) < {THIS_CASE} ORDER BY {NEWEST_FIRST} LIMIT {MAX_BASELINE_CASES}
    ) CROSS JOIN case_steps ON case_id = id WHERE person = :person AND {IS_COMPLETE_STEP}"""
    return query_cases(Permission.EDIT, sql, **case, person=person)


def find_merge_candidates(case: Row) -> dict[str, Row]:
    """Return the recordings immediately "before" and "after" `case`, within MAX_MERGE_GAP_H."""
    candidates = {}
    for side, operator, order in (("before", "<", NEWEST_FIRST), ("after", ">", OLDEST_FIRST)):
        sql = f"""SELECT * FROM accessible_cases WHERE NOT video_removed AND state != 'recording'
            AND (started_at IS :started_at
                OR abs(julianday(started_at) - julianday(:started_at)) < {MAX_MERGE_GAP_H / 24})
            AND ({OLDEST_FIRST}) {operator} {THIS_CASE} ORDER BY {order} LIMIT 1"""
        if rows := query_cases(Permission.MANAGE, sql, **case):
            candidates[side] = rows[0]
    return candidates


def find_comparison_candidates(case: Row, step: str) -> dict[str, list[Row]]:
    """Return cases of the same technique with video of `step`, in titled groups."""
    groups = {}
    for title, condition in {
        "Examples": "example",
        "The same surgeon": "NOT example AND surgeon IS :surgeon",
        "Other surgeons": "NOT example AND surgeon IS NOT :surgeon",
    }.items():
        sql = f"""SELECT * FROM accessible_cases
            WHERE {condition} AND id != :id AND NOT video_removed AND technique = :technique
                AND EXISTS (SELECT 1 FROM case_steps WHERE case_id = id AND step = :step)
            ORDER BY {NEWEST_FIRST} LIMIT {MAX_COMPARISON_CASES}"""
        if rows := query_cases(Permission.VIEW, sql, **case, step=step):
            groups[title] = rows
    return groups


def list_cases_to_label(limit: int) -> list[str]:
    """Return the newest analysed cases with video; simulated ones only if there are no others."""
    sql = f"""SELECT id, simulated FROM accessible_cases
        WHERE kind = 'case' AND has_report AND state = 'ready' AND NOT video_removed
        ORDER BY simulated, {NEWEST_FIRST} LIMIT :limit"""
    rows = query_cases(Permission.MANAGE, sql, limit=limit)
    return [row["id"] for row in rows if row["simulated"] == rows[0]["simulated"]]


def count_cases_by_model() -> dict[str, int]:
    sql = "SELECT model, count(*) AS count FROM accessible_cases WHERE kind = 'case' GROUP BY model"
    return {row["model"]: row["count"] for row in query_cases(Permission.MANAGE, sql)}


def list_outdated_cases(model: str, status: str) -> list[str]:
    """Return other models' cases with `status` (a case state or "without_video"), newest first."""
    sql = f"""SELECT id FROM accessible_cases WHERE kind = 'case' AND has_report AND model != :model
        AND :status = CASE WHEN video_removed THEN 'without_video' ELSE state END
        ORDER BY {NEWEST_FIRST}"""
    return [row["id"] for row in query_cases(Permission.MANAGE, sql, model=model, status=status)]


@dataclass(frozen=True)
class CaseSeries:
    """The cases of one technique by `person`, or by everyone if `person` is empty."""

    person: str
    technique: str
    simulated: int
    case_count: int
    whole_count: int  # Cases that are whole operations; the others are clips.

    def list_step_metrics(self, step: str) -> list[Row]:
        sql = f"""SELECT id, started_at, model, {METRIC_COLUMNS} FROM accessible_cases
            CROSS JOIN case_steps ON case_id = id AND step = :step
            WHERE {{series}} AND {IS_COMPLETE_STEP} ORDER BY {OLDEST_FIRST}"""
        return self._query(sql, step=step)

    def list_ratings(self, step: str) -> list[Row]:
        """Return the mean ratings of `step` with its metrics; of all steps for WHOLE_CASE."""
        sql = f"""SELECT id, started_at, person, step, rubric, lowest, highest, mean,
            {METRIC_COLUMNS}
            FROM case_ratings CROSS JOIN case_steps USING (case_id, step)
            JOIN accessible_cases ON id = case_id
            WHERE {{series}} AND {IS_COMPLETE_STEP} AND :step IN (step, '{WHOLE_CASE}')
            ORDER BY {OLDEST_FIRST}"""
        return self._query(sql, step=step)

    def list_whole_operations(self) -> list[Row]:
        """Return each case's id with one of its operators, or an empty `person` if it has none."""
        return self._query("""SELECT id, coalesce(min(person), '') AS person FROM accessible_cases
            LEFT JOIN case_people ON case_id = id AND operated
            WHERE whole AND {series} GROUP BY id""")

    def list_flags(self) -> list[Row]:
        return self._query("""SELECT id, whole, flag, status
            FROM (SELECT case_id, person, kind AS flag, status FROM case_flags)
            CROSS JOIN accessible_cases ON id = case_id WHERE {series}""")

    def list_operators(self) -> list[Row]:
        return self._query("""SELECT min(name) AS name, count(*) AS cases, max(started_at) AS latest
            FROM case_people JOIN accessible_cases ON id = case_id
            WHERE operated AND {series} GROUP BY person""")

    def _query(self, sql: str, **values: str) -> list[Row]:
        """Replace `{series}` in `sql` with the series' condition, which needs a `person` column."""
        condition = f"{IS_COUNTED} AND technique = :technique AND simulated = :simulated"
        condition += " AND person = :person" if self.person else ""
        return query_cases(Permission.EDIT, sql.format(series=condition), **vars(self), **values)


def list_series(person: str) -> list[CaseSeries]:
    """Return real series before simulated ones, and then the largest first."""
    sql = f"""SELECT technique, simulated, count(*) AS case_count, sum(whole) AS whole_count
        FROM accessible_cases WHERE {IS_COUNTED} AND {IS_OPERATOR if person else "1"}
        GROUP BY technique, simulated ORDER BY simulated, case_count DESC"""
    return [CaseSeries(person, **row) for row in query_cases(Permission.EDIT, sql, person=person)]


def find_ids_by_patient_or_day(patient_key: str, day: str) -> list[str]:
    """Search all cases, for the audit log. `day` is an ISO date in local time."""
    condition = "folded(patient) = ? OR date(started_at, 'localtime') = ?"
    return context.store.find_case_ids(condition, [patient_key, day])

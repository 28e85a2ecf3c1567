"""entered.json: what people entered about a case. Analysis only reads it."""

import math
import secrets
from typing import Any, Literal, TypeVar

from pydantic import Field

from phacobox.constants import WHOLE_CASE
from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument, StoredRecord
from phacobox.storage.person_names import make_person_key
from phacobox.surgery.result_schema import StepJson

ANNOTATIONS_FILE = "entered.json"
JOIN_TOLERANCE_S = 0.25


class TimedRecord(StoredRecord):
    """Lists of these are sliced and shifted when a case is split or merged."""

    start_s: float = Field(ge=0)
    end_s: float = Field(ge=0)


class StepAnnotation(TimedRecord):
    step: str

    @classmethod
    def from_result(cls, step: StepJson) -> "StepAnnotation":
        return cls(step=step["step"], start_s=step["start_s"], end_s=step["end_s"])


class FlagReview(TimedRecord):
    """A person's verdict on a flag, or a complication that they added."""

    kind: str
    verdict: Literal["confirmed", "dismissed"]
    by: str = ""


class CaseComment(TimedRecord):
    id: str = Field(default_factory=lambda: secrets.token_hex(4))
    text: str
    by: str = ""


class ItemScore(StoredRecord):
    item: str
    step: str
    score: int


class CaseRating(StoredRecord):
    """Stores its item titles, so it remains valid after its rubric is replaced."""

    by: str
    rubric: str
    lowest: int
    highest: int
    scores: list[ItemScore]


class CaseAnnotations(JsonDocument):
    surgeon: str = ""
    patient: str = ""  # the hospital's reference
    eye: Literal["", "OD", "OS"] = ""
    technique: Literal["", "phaco", "msics"] = ""
    limbus_mm: float | None = None  # white-to-white
    starred: bool = False
    example: bool = False  # shared with all trainees
    steps: list[StepAnnotation] | None = None  # None leaves them to detection
    steps_by_teacher: bool = False  # the unit learns from such steps
    reviews: list[FlagReview] = []
    comments: list[CaseComment] = []
    operators: dict[str, str] = {}  # by step: who did it, if not the surgeon
    ratings: list[CaseRating] = []
    biometry: dict[str, Any] | None = None  # as iol.biometry stores it
    lens: dict[str, Any] | None = None  # the prediction made from it
    # Fields that, unless empty, only a teacher can change. The default covers an unknown author.
    teacher_fields: list[str] = ["starred", "steps"]

    @property
    def is_retention_exempt(self) -> bool:
        return self.starred or any(review.verdict == "confirmed" for review in self.reviews)

    def get_report_inputs(self) -> tuple[object, ...]:
        return self.surgeon, self.technique, self.limbus_mm, self.steps, self.lens

    def get_operator(self, step: str) -> str:
        return self.operators.get(step, self.surgeon)

    def map_operator_keys(self, steps: list[str]) -> dict[str, str]:
        """Map `steps` to person keys. WHOLE_CASE maps to "" unless one person did every step."""
        keys = {step: make_person_key(self.get_operator(step)) for step in steps}
        distinct_keys = set(keys.values()) or {make_person_key(self.surgeon)}
        return keys | {WHOLE_CASE: distinct_keys.pop() if len(distinct_keys) == 1 else ""}

    def slice_interval(self, start_s: float, end_s: float) -> "CaseAnnotations":
        """Return one side of a split. The later side is taken to be another patient."""
        side = self.model_copy(deep=True)
        for name, value in side:
            if isinstance(value, list) and value and isinstance(value[0], TimedRecord):
                setattr(side, name, _shift_records(value, -start_s, start_s, end_s))
        side.steps = side.steps or None  # the correction was of the other side
        if start_s > 0:
            side.patient, side.eye, side.limbus_mm, side.example = "", "", None, False
            side.operators, side.ratings, side.biometry, side.lens = {}, [], None, None
        return side

    def merge_with(self, later: "CaseAnnotations", at_s: float) -> "CaseAnnotations":
        """Append `later` at `at_s`. Raise InputError rather than drop a conflicting value."""
        merged = self.model_copy(deep=True)
        for name, later_value in later:
            value = getattr(merged, name, None)
            if isinstance(later_value, list):
                if later_value and isinstance(later_value[0], TimedRecord):
                    later_value = _shift_records(later_value, at_s, 0, math.inf)
                    later_value = [r for r in later_value if not _rejoin(value or [], r, at_s)]
                setattr(merged, name, [*(value or []), *later_value])
            elif not value:
                setattr(merged, name, later_value)
            elif later_value and later_value != value:
                raise InputError(f"the cases differ in {name}; make it the same before merging")
        merged.teacher_fields = sorted(set(merged.teacher_fields))
        merged.steps_by_teacher = self.steps_by_teacher and later.steps_by_teacher
        merged.example = self.example and later.example
        return merged


TimedT = TypeVar("TimedT", bound=TimedRecord)


def _rejoin(earlier_records: list[TimedT], record: TimedT, at_s: float) -> bool:
    """If `record` continues one of `earlier_records` across `at_s`, extend that one."""
    for earlier in earlier_records:
        is_adjacent = max(abs(earlier.end_s - at_s), record.start_s - at_s) < JOIN_TOLERANCE_S
        times = {"start_s": record.start_s, "end_s": record.end_s}
        if is_adjacent and earlier.model_copy(update=times).model_dump() == record.model_dump():
            earlier.end_s = record.end_s
            return True
    return False


def _shift_records(
    records: list[TimedT], offset_s: float, start_s: float, end_s: float
) -> list[TimedT]:
    """Clip `records` to the interval from `start_s` to `end_s`, then add `offset_s`."""
    shifted = []
    for record in records:
        if record.start_s < end_s and (record.end_s > start_s or record.start_s == start_s):
            shifted.append(copy := record.model_copy())
            copy.start_s = round(max(record.start_s, start_s) + offset_s, 6)
            copy.end_s = round(min(record.end_s, end_s) + offset_s, 6)
    return shifted

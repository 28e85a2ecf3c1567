"""Rating rubrics: the OSACSS items, and one of the hospital's own."""

import re
import zlib
from contextlib import suppress
from itertools import count

from phacobox.constants import WHOLE_CASE
from phacobox.errors import InputError
from phacobox.storage.json_document import JsonDocument, StoredRecord
from phacobox.storage.store import Store
from phacobox.surgery.ratings import MAX_RATING, MIN_RATING, OSACSS_ITEMS
from phacobox.surgery.steps.reader import SPELLINGS
from phacobox.surgery.steps.timeline import STEP_TITLES
from phacobox.tables import Row, normalise_name, parse_table
from phacobox.util.files import lock_file

RUBRIC_FILE, RUBRIC_HISTORY_FILE = "rubric.json", "rubric-history.json"
MAX_ITEMS, MAX_TITLE_LENGTH, MAX_GUIDE_LENGTH = 60, 200, 3000
MAX_SCORE = 10
STEP_NAMES = SPELLINGS | dict.fromkeys(("", WHOLE_CASE, "wholecase", "global"), WHOLE_CASE)
# As in "1 Novice", "Novice (1)", "Level 3" and "Beginner (score = 3)".
LEVEL_HEADING = re.compile(r"(?<![\w.])\d{1,2}(?!\w)")
HEADINGS = {
    "item": ["items", "criterion", "title"],
    "step": ["phase"],
    "guide": ["description", "anchors"],
}


class RubricItem(StoredRecord):
    title: str
    step: str = WHOLE_CASE  # its operator is the person rated
    guide: str = ""


class Rubric(JsonDocument):
    name: str
    lowest: int = MIN_RATING
    highest: int = MAX_RATING
    items: list[RubricItem]

    @property
    def version(self) -> str:
        """Identifies a form's rubric, so that its scores are never applied to other items."""
        return f"{zlib.crc32(self.model_dump_json().encode()):08x}"

    @property
    def scale_key(self) -> str:
        """Equal for rubrics whose ratings can be pooled: the same items and score range."""
        return repr((self.lowest, self.highest, sorted((x.step, x.title) for x in self.items)))


class RubricHistory(JsonDocument):
    scale_keys: dict[str, str] = {}  # of every rubric that was loaded, by name


def list_rubrics(store: Store) -> list[Rubric]:
    own = load_hospital_rubric(store)
    return [own, OSACSS] if own else [OSACSS]


def load_hospital_rubric(store: Store) -> Rubric | None:
    file = store.site_directory / RUBRIC_FILE
    return Rubric.load(file) if file.exists() else None


def replace_hospital_rubric(store: Store, rubric: Rubric | None) -> None:
    """Ratings are keyed by name, so a changed `rubric` is renamed "NAME (version N)"."""
    history_file = store.site_directory / RUBRIC_HISTORY_FILE
    with lock_file(store.private_directory / "rubric.lock"):
        history = RubricHistory.load_or_default(history_file)
        with suppress(InputError):  # A damaged rubric can be replaced.
            if current := load_hospital_rubric(store):
                history.scale_keys[current.name] = current.scale_key
        if rubric:
            rated = store.query("SELECT DISTINCT rubric FROM case_ratings")
            taken = {row["rubric"]: "" for row in rated} | history.scale_keys
            names = (rubric.name + f" (version {n})" * (n > 1) for n in count(1))
            key = rubric.scale_key
            rubric.name = next(name for name in names if taken.get(name, key) == key)
        history.save(history_file)
        if rubric:
            rubric.save(store.site_directory / RUBRIC_FILE)
        else:
            (store.site_directory / RUBRIC_FILE).unlink(missing_ok=True)


def parse_rubric(
    content: bytes, file: str, name: str, lowest: int, highest: int
) -> tuple[Rubric, list[str]]:
    """Parse a table with one row per item. Return the rubric and the unused headings."""
    table = parse_table(content, file, ["item"], HEADINGS)
    level_columns = [
        index
        for index, heading in enumerate(table.header)
        if (level := LEVEL_HEADING.search(heading)) and lowest <= int(level[0]) <= highest
    ]
    if not 0 < len(table.rows) <= MAX_ITEMS:
        raise InputError(f"{file}: a rubric has from 1 to {MAX_ITEMS} items")
    if not name or normalise_name(name) == normalise_name(OSACSS.name):
        raise InputError(f"give the rubric a name, other than {OSACSS.name}")
    if lowest >= highest:
        raise InputError("the highest score must be above the lowest")
    items: dict[tuple[str, str], RubricItem] = {}
    for row in table.rows:
        item = _parse_item(row, level_columns)
        if items.setdefault((item.step, item.title), item) is not item:
            raise row.error("item", "it is there twice")
    used_columns = {*level_columns, *map(table.find_column, HEADINGS)}
    unused = [text for index, text in enumerate(table.header) if text and index not in used_columns]
    return Rubric(name=name, lowest=lowest, highest=highest, items=list(items.values())), unused


def _parse_item(row: Row, level_columns: list[int]) -> RubricItem:
    title, header = " ".join(row.text("item").split()), row.table.header
    levels = [f"{header[index]}: {row.cells[index]}" for index in level_columns if row.cells[index]]
    guide = " · ".join(filter(None, [row.text("guide"), *levels]))
    if not normalise_name(title) or len(title) > MAX_TITLE_LENGTH:
        raise row.error("item", f"an item is words of up to {MAX_TITLE_LENGTH} characters")
    if len(guide) > MAX_GUIDE_LENGTH:
        raise row.error("guide", f"longer than the limit of {MAX_GUIDE_LENGTH} characters")
    if not (step := STEP_NAMES.get(normalise_name(row.text("step")))):
        raise row.error("step", f"leave it empty, or use one of {', '.join(STEP_TITLES.values())}")
    return RubricItem(title=title, step=step, guide=guide)


OSACSS = Rubric(
    name="OSACSS", items=[RubricItem(title=t, step="phaco") for t in OSACSS_ITEMS.values()]
)

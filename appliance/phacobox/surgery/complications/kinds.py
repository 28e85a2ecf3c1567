"""The three complications, and the search window of each."""

from collections.abc import Iterable
from typing import NamedTuple

PROLAPSE, RUPTURE, VITREOUS = KINDS = ("iris_prolapse", "capsule_rupture", "vitreous_loss")
COMPLICATION_TITLES = {
    PROLAPSE: "Iris prolapse",
    RUPTURE: "Posterior capsule rupture",
    VITREOUS: "Vitreous loss",
}
CORTICAL_WASH, NUCLEUS_REMOVAL = "irrigation_aspiration", ("phaco", "nucleus_delivery")
MIN_POST_NUCLEUS_S = 10  # a recording that stops sooner after the nucleus is searched whole

StepSpan = tuple[str, float, float]  # name, start_s, end_s
Span = tuple[float, float]


class SearchWindow(NamedTuple):
    spans: list[Span]
    description: str  # completes "Searched ..."


def get_baseline_end_s(steps: Iterable[StepSpan]) -> float:
    """Return the end of the first incisions if they start the recording, and else zero."""
    first, *later = sorted(steps, key=lambda step: step[1]) or [("", 0.0, 0.0)]
    return first[2] if first[0] == "wounds" and any(x[0] != "wounds" for x in later) else 0.0


def get_search_window(kind: str, steps: Iterable[StepSpan], duration_s: float) -> SearchWindow:
    """A rupture can come early and cancel the wash, so a missing step widens the search."""
    ordered = sorted(steps, key=lambda step: step[1])
    washes = [(start, end) for name, start, end in ordered if name == CORTICAL_WASH]
    removed = [end for name, _, end in ordered if name in NUCLEUS_REMOVAL]
    if kind == PROLAPSE:
        return SearchWindow([(0.0, duration_s)], "the whole case")
    if washes and kind == RUPTURE:
        return SearchWindow(washes, "cortical wash")
    if washes:
        return SearchWindow(
            [(washes[0][0], duration_s)], "from the start of cortical wash to the end"
        )
    if removed and duration_s - removed[-1] >= MIN_POST_NUCLEUS_S:
        description = "from the removal of the nucleus to the end, as no cortical wash was found"
        return SearchWindow([(removed[-1], duration_s)], description)
    return SearchWindow([(0.0, duration_s)], "the whole case, as no cortical wash was found")

"""Combines the analysis with people's verdicts and ratings.

A verdict is keyed by kind and time, so it survives reanalysis. A confirmed one that overlaps no
flag is listed by itself, like a complication that a person added.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from phacobox.storage.annotations import CaseAnnotations, FlagReview
from phacobox.storage.person_names import make_person_key
from phacobox.surgery.result_schema import CaseResult, FlagJson


@dataclass(frozen=True)
class ReviewedFlag:
    kind: str
    start_s: float
    end_s: float
    flag: FlagJson | None
    review: FlagReview | None

    @property
    def status(self) -> str:
        """Only a person confirms or dismisses a flag; a model's verdict leaves it open."""
        return self.review.verdict if self.review else "open"

    def to_json(self) -> dict[str, object]:
        interval = {"kind": self.kind, "start_s": self.start_s, "end_s": self.end_s}
        return {**interval, "status": self.status, "added_by_hand": self.flag is None}


class RatingScale(NamedTuple):
    step: str
    rubric: str
    lowest: int
    highest: int


def get_reviewed_flags(
    result: CaseResult | None, annotations: CaseAnnotations
) -> list[ReviewedFlag]:
    flags, matched_reviews = [], []
    for flag in result["flags"] if result else []:
        key = flag["kind"], flag["start_s"], flag["end_s"]
        reviews = [review for review in annotations.reviews if review_overlaps(review, *key)]
        matched_reviews += reviews
        # If two flags have merged into one, a confirmation takes precedence over a dismissal.
        review = min(reviews, key=lambda review: review.verdict != "confirmed", default=None)
        flags.append(ReviewedFlag(*key, flag, review))
    for review in annotations.reviews:
        if review.verdict == "confirmed" and review not in matched_reviews:
            flags.append(ReviewedFlag(review.kind, review.start_s, review.end_s, None, review))
    return sorted(flags, key=lambda flag: flag.start_s)


def find_operator_key(
    annotations: CaseAnnotations, steps: Sequence[tuple[str, float, float]], time_s: float
) -> str:
    """Return whom a flag at `time_s` counts for. Between steps, it is the earlier operator."""
    started = [name for name, start_s, _ in steps if start_s <= time_s]
    step = started[-1] if started else steps[0][0] if steps else ""
    return make_person_key(annotations.get_operator(step))


def review_overlaps(review: FlagReview, kind: str, start_s: float, end_s: float) -> bool:
    return review.kind == kind and review.start_s <= end_s and start_s <= review.end_s


def compute_mean_ratings(annotations: CaseAnnotations) -> dict[RatingScale, float]:
    """Average over items, then over raters. Ratings of the rater's own steps are excluded."""
    scores: dict[RatingScale, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rating in annotations.ratings:
        for item in rating.scores:
            if make_person_key(rating.by) != make_person_key(annotations.get_operator(item.step)):
                scale = RatingScale(item.step, rating.rubric, rating.lowest, rating.highest)
                scores[scale][rating.by].append(item.score)
    return {scale: fmean(map(fmean, by_rater.values())) for scale, by_rater in scores.items()}

"""The paper's rules for flag verdicts and case outcomes."""

from collections.abc import Sequence

from phacobox.surgery.complications.kinds import PROLAPSE, RUPTURE, VITREOUS
from phacobox.surgery.complications.verification_result import VlmAnswer

UNVERIFIED, CONFIRMED, DISMISSED = "unverified", "confirmed", "dismissed"
NOT_MEASURED, PARTLY_MEASURED, NO_FLAG = "not_measured", "partly_measured", "no_flag"
MIN_MEASURED_FRACTION = 0.5  # of the search window, for the absence of a flag to mean something
# SAM 2 dismisses only what it clearly does not see: a missed complication costs more than a review.
MIN_SAM_SCORE = 0.5

UNQUALIFIED_NOTE = " (it is not qualified for this complication, so this does not count)"
SIGN_DESCRIPTIONS = {
    PROLAPSE: "Iris-coloured tissue lies across the edge of the cornea",
    RUPTURE: "A straight line stays in the pupil",
    VITREOUS: "The pupil is drawn out to a peak",
}


def passes_sam(sam_score: float | None) -> bool:
    return sam_score is None or sam_score >= MIN_SAM_SCORE


def decide_verdicts(
    kind: str,
    responses: Sequence[tuple[float | None, VlmAnswer | None]],
    sam_qualified: bool,
    vlm_qualified: bool,
) -> list[str]:
    """Return a verdict for each flag of `kind`, from its SAM 2 score and VLM answer."""
    # The output of an unqualified model counts as absent.
    responses = [(x if sam_qualified else None, y if vlm_qualified else None) for x, y in responses]
    kept = [answer for score, answer in responses if passes_sam(score)]
    total = sum(compute_support(kind, answer) for answer in kept if answer)
    results = []
    for sam_score, answer in responses:
        if not passes_sam(sam_score):
            results.append(DISMISSED)
        elif answer is None:
            results.append(UNVERIFIED)
        elif not compute_support(kind, answer):
            results.append(DISMISSED)
        elif total >= 1:
            results.append(CONFIRMED)
        else:  # partial support, which a pending answer could complete
            results.append(UNVERIFIED if None in kept else DISMISSED)
    return results


def decide_outcome(
    flag_verdicts: Sequence[str], measured_fraction: float, unlisted_count: int
) -> str:
    """A partly measured window, or one with unlisted flags, is never reported as clear."""
    for verdict in (CONFIRMED, UNVERIFIED):
        if verdict in flag_verdicts:
            return verdict
    if measured_fraction >= MIN_MEASURED_FRACTION and not unlisted_count:
        return DISMISSED if flag_verdicts else NO_FLAG
    return PARTLY_MEASURED if measured_fraction else NOT_MEASURED


def explain_flag(
    kind: str,
    score: float,
    sam_score: float | None,
    answer: VlmAnswer | None,
    sam_qualified: bool,
    vlm_qualified: bool,
) -> str:
    sentences = [f"{SIGN_DESCRIPTIONS[kind]}: {score:.1f} times the threshold."]
    if sam_score is not None:
        sam_note = ", too little to keep the flag" if sam_qualified else UNQUALIFIED_NOTE
        sam_note = "" if passes_sam(sam_score) else sam_note
        sentences.append(f"SAM 2 measured {sam_score:.1f} times the threshold{sam_note}.")
    if answer:
        summary = f"The VLM said {answer.verdict}, with {answer.confidence} confidence"
        vlm_note = "" if vlm_qualified else UNQUALIFIED_NOTE
        sentences.append(f"{summary}{vlm_note}: “{answer.reason}”")
    return " ".join(sentences)


def compute_support(kind: str, answer: VlmAnswer) -> float:
    """A case is positive when the support of its answers adds up to 1."""
    if kind == VITREOUS and answer.verdict == "yes":
        return {"high": 1.0, "medium": 0.5, "low": 0.0}[answer.confidence]
    return float(answer.verdict == "yes" or (kind == RUPTURE and answer.verdict == "unsure"))

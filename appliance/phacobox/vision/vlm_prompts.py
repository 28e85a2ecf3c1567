"""The VLM's prompts. Their hash keys each qualification, so a change expires all of them."""

from pydantic import TypeAdapter

from phacobox.surgery.complications.kinds import PROLAPSE, RUPTURE, VITREOUS
from phacobox.surgery.complications.verification_result import VlmAnswer
from phacobox.vision.vlm_client import VlmClient
from phacobox.vision.vlm_worker import Json

VLM_IMAGE_PX = 512
_CONTEXT = "This is an eye during cataract surgery, seen through the microscope. "
_ANSWER_FORMAT = (
    " Most such pictures are normal. Answer in JSON: verdict (yes, no or unsure),"
    " confidence (low, medium or high) and reason (one short sentence on what you see)."
)
# Each describes the sign, and then its known false positives.
_SIGNS = {
    PROLAPSE: "Is there iris prolapse: dark brown-red tissue bulging out of an incision, beyond "
    "the outer edge of the iris? Instruments, bright red blood, ink marks and glare are not.",
    RUPTURE: "Is the posterior capsule torn: a thin, straight tear line within the pupil? "
    "Instruments, leftover cortex, the round capsule opening and a lens implant's rim are not.",
    VITREOUS: "Is there vitreous loss: a pupil drawn out to a peak or teardrop, perhaps with "
    "translucent strands? An oval pupil, an unclear edge or an instrument over the edge is not.",
}
PROMPTS = {kind: _CONTEXT + sign + _ANSWER_FORMAT for kind, sign in _SIGNS.items()}
ANSWER_FIELDS: dict[str, Json] = {
    "verdict": {"type": "string", "enum": ["yes", "no", "unsure"]},
    "confidence": {"type": "string", "enum": ["low", "medium", "high"]},
    "reason": {"type": "string", "maxLength": 140},
}


def query_complication(vlm: VlmClient, kind: str, jpeg: bytes) -> VlmAnswer:
    fields = vlm.query_image(jpeg, PROMPTS[kind], ANSWER_FIELDS)
    reason = "".join(x if x.isprintable() else " " for x in fields["reason"]).strip()
    return TypeAdapter(VlmAnswer).validate_python(fields | {"reason": reason})

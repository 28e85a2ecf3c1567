"""The segmentation classes and the steps of a cataract operation."""

from typing import Literal

ANATOMY = ("pupil", "limbus")
INSTRUMENTS = (
    "blade",
    "forceps",
    "second_instrument",
    "sponge",
    "cannula",
    "phaco",
    "irrigation_aspiration",
    "lens_injector",
)
CLASSES = ANATOMY + INSTRUMENTS
CLASS_INDEX = {name: index for index, name in enumerate(CLASSES)}
PUPIL, LIMBUS = CLASS_INDEX["pupil"], CLASS_INDEX["limbus"]
DETECTION_THRESHOLD = 0.5  # the minimum score of an accepted detection
LENS_STATES = ("cataract", "empty", "iol")  # What the capsule holds.

PHACO_STEPS = (
    "wounds",
    "inject_anterior_chamber",
    "capsulorhexis",
    "hydrodissection",
    "phaco",
    "irrigation_aspiration",
    "inject_lens",
    "remove_viscoelastic",
    "close_wounds",
)
# Manual small-incision surgery delivers the nucleus whole, in place of `phaco`.
STEPS = (*PHACO_STEPS[:5], "nucleus_delivery", *PHACO_STEPS[5:])
WHOLE_CASE = "all"
TECHNIQUES = ("phaco", "msics")

LiveCommand = Literal["start", "stop", "skip", "unskip", "discard"]
UNSAVED_KEY_FILE = "recovery-key-unsaved"  # In the data directory. Capture waits while it exists.
MAX_CAPTURE_PIXELS = 1920 * 1200  # Larger live frames are downscaled.

TYPICAL_LIMBUS_MM = 11.7
DISCLAIMER = "For teaching, audit and research. Not a medical device; not for clinical decisions."

# Bright, and distinct from blood, iris and sclera.
OVERLAY_COLOURS = {
    "pupil": (0, 229, 255),
    "limbus": (130, 177, 255),
    "blade": (255, 255, 255),
    "forceps": (118, 255, 3),
    "second_instrument": (255, 234, 0),
    "sponge": (178, 190, 197),
    "cannula": (29, 233, 182),
    "phaco": (245, 90, 255),
    "irrigation_aspiration": (68, 138, 255),
    "lens_injector": (190, 150, 255),
}

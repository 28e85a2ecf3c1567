"""The measured quantities and their valid ranges. Parsers raise ValueError."""

from dataclasses import dataclass

from phacobox.tables import normalise_name, parse_number
from phacobox.tables.cell_parsers import quote_cell

UNIT_SPELLINGS = {"mm": ("mm",), "µm": ("µm", "μm", "um"), "°": ("°", "degrees", "deg")}
MISTAKEN_UNITS = {"mm": {"µm": 1e-3, "cm": 10, "m": 1e3}, "µm": {"mm": 1e3}, "°": {}}


@dataclass(frozen=True)
class Quantity:
    title: str
    unit: str
    minimum: float  # a value outside these limits is a data error
    maximum: float

    def parse(self, text: str, decimal_marks: str = ".,") -> float:
        for spelling in UNIT_SPELLINGS[self.unit]:
            if text.lower().endswith(spelling) and (number := text[: -len(spelling)]):
                return self.validate(parse_number(number, decimal_marks))
        return self.validate(parse_number(text, decimal_marks))

    def validate(self, value: float) -> float:
        if self.minimum <= value <= self.maximum:
            return value
        limits = self.format_range(self.minimum, self.maximum)
        cause = f"{value:g} is impossible: {self.title} is {limits}"
        for unit, factor in MISTAKEN_UNITS[self.unit].items():
            # Any value fits a range from zero in some unit, so only µm is suggested there.
            if self.minimum <= value * factor <= self.maximum and (self.minimum or factor < 1):
                raise ValueError(f"{cause}; is it in {unit}?")
        raise ValueError(cause)

    def format_range(self, low: float, high: float) -> str:
        return f"{low:g} to {high:g}{'' if self.unit == '°' else ' '}{self.unit}"


QUANTITIES = {
    "al_mm": Quantity("axial length", "mm", 14, 40),
    "lt_mm": Quantity("lens thickness", "mm", 2, 8),
    "leq_mm": Quantity("lens equator depth", "mm", 1.5, 9),
    "decentration_mm": Quantity("lens decentration", "mm", 0, 3),
    "decentration_axis_deg": Quantity("decentration axis", "°", 0, 360),
    "tilt_deg": Quantity("lens tilt", "°", 0, 30),
    "tilt_axis_deg": Quantity("tilt axis", "°", 0, 360),
    "cct_mm": Quantity("corneal thickness", "mm", 0.25, 1.2),
    "acd_mm": Quantity("chamber depth from the epithelium", "mm", 1, 6.5),
    "w2w_mm": Quantity("white-to-white", "mm", 8, 16),
    # CASIA2 conventions.
    "cct_um": Quantity("corneal thickness", "µm", 250, 1200),
    "aqd_mm": Quantity("chamber depth from the endothelium", "mm", 0.5, 6),
    # Postoperative.
    "post_decentration_mm": Quantity("implant decentration", "mm", 0, 3),
    "post_decentration_axis_deg": Quantity("implant decentration axis", "°", 0, 360),
    "post_tilt_deg": Quantity("implant tilt", "°", 0, 30),
    "post_tilt_axis_deg": Quantity("implant tilt axis", "°", 0, 360),
    "post_acd_mm": Quantity("depth of the implant from the epithelium", "mm", 2, 8),
    "post_aqd_mm": Quantity("depth of the implant from the endothelium", "mm", 1.5, 7.5),
    "post_lt_mm": Quantity("implant thickness", "mm", 0.1, 2),
}
_VECTOR_QUANTITIES = ("decentration_mm", "decentration_axis_deg", "tilt_deg", "tilt_axis_deg")
CORE_QUANTITIES = ("al_mm", "lt_mm", "leq_mm", *_VECTOR_QUANTITIES)
CASIA_QUANTITIES = CORE_QUANTITIES[2:]  # an optical biometer does not measure these
OPTIONAL_QUANTITIES = ("cct_mm", "acd_mm", "w2w_mm")  # a fitted model may use these too
PREOPERATIVE_QUANTITIES = (*CORE_QUANTITIES, *OPTIONAL_QUANTITIES)
POSTOPERATIVE_QUANTITIES = tuple(f"post_{x}" for x in (*_VECTOR_QUANTITIES, "acd_mm", "lt_mm"))

# Exclusion criteria of the published study, which a refit also applies.
EXCLUSIONS = {"weak_zonules": "weak zonules", "previous_surgery": "earlier eye surgery"}

SIDES = {
    **dict.fromkeys(("od", "r", "re", "right", "righteye", "odright", "rightod"), "OD"),
    **dict.fromkeys(("os", "l", "le", "left", "lefteye", "osleft", "leftos"), "OS"),
}
YES_NO_VALUES = {
    **dict.fromkeys(("yes", "y", "true", "1", "x", "on"), True),
    **dict.fromkeys(("no", "n", "false", "0", "none", ""), False),
}


def parse_side(text: str) -> str:
    if "?" not in text and (side := SIDES.get(normalise_name(text))):
        return side
    found = f"{quote_cell(text)} is not a side" if text else "no side"
    raise ValueError(f"{found}; give OD (right) or OS (left)")


def parse_yes_no(text: str) -> bool:
    if text.casefold() not in YES_NO_VALUES:
        raise ValueError(f"{quote_cell(text)} is neither yes nor no")
    return YES_NO_VALUES[text.casefold()]

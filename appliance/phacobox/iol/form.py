"""The fields and validation of the biometry form."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from phacobox.iol.biometry import Biometry
from phacobox.iol.model import IolModel
from phacobox.iol.published_model import PUBLISHED_MODEL
from phacobox.iol.quantities import (
    CASIA_QUANTITIES,
    EXCLUSIONS,
    QUANTITIES,
    parse_side,
    parse_yes_no,
)


class BiometryField(NamedTuple):
    name: str
    title: str
    kind: str  # side, number or tick
    unit: str = ""
    hint: str = ""


def get_form_fields(model: IolModel = PUBLISHED_MODEL) -> list[BiometryField]:
    fields = [BiometryField("eye", "Eye", "side")]
    for name in dict.fromkeys((*model.required_quantities, "w2w_mm")):
        quantity = QUANTITIES[name]
        if name not in model.required_quantities:
            hint = "optional; sets a case’s scale"
        elif name in model.typical_ranges:
            hint = f"usually {quantity.format_range(*model.typical_ranges[name])}"
        else:
            hint = quantity.format_range(quantity.minimum, quantity.maximum)
        title = quantity.title.capitalize()
        fields.append(BiometryField(name, title, "number", quantity.unit, hint))
    fields += [BiometryField(name, text.capitalize(), "tick") for name, text in EXCLUSIONS.items()]
    return fields


def validate_form(
    form: Mapping[str, str], model: IolModel = PUBLISHED_MODEL, *, for_case: bool = False
) -> tuple[Biometry | None, dict[str, str]]:
    """Return the biometry and no errors, or None and a message for each invalid field.

    `for_case` also accepts white-to-white without CASIA2 values: a scale but no prediction.
    """
    fields = get_form_fields(model)
    texts = {field.name: form.get(field.name, "").strip() for field in fields}
    filled = [field.name for field in fields if field.kind == "number" and texts[field.name]]
    is_scale_only = for_case and "w2w_mm" in filled and not {*filled} & {*CASIA_QUANTITIES}
    required = () if is_scale_only else model.required_quantities
    errors = {name: "no value" for name in required if not texts[name]}
    parsers: dict[str, Callable[[str], Any]] = {
        "eye": parse_side,
        **{name: QUANTITIES[name].parse for name in filled},
        **dict.fromkeys(EXCLUSIONS, parse_yes_no),
    }
    parsed = {}
    for name, parse in parsers.items():
        try:
            parsed[name] = parse(texts[name])
        except ValueError as error:
            errors[name] = str(error)
    if errors:
        return None, errors
    exclusions = tuple(name for name in EXCLUSIONS if parsed[name])
    return Biometry(parsed["eye"], {name: parsed[name] for name in filled}, exclusions), {}

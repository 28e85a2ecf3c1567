"""One eye's measurements, as they are attached to a case."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from phacobox.errors import InputError
from phacobox.iol.eye_batch import EyeBatch
from phacobox.iol.quantities import EXCLUSIONS, PREOPERATIVE_QUANTITIES, QUANTITIES, parse_side
from phacobox.util.formats import FORMAT_VERSION, check_format_version


@dataclass(frozen=True)
class Biometry:
    """Validated on construction. It contains no patient identifier."""

    eye: str  # OD or OS
    values: Mapping[str, float]  # by quantity; any may be absent
    exclusions: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        unknown = {*self.values} - {*PREOPERATIVE_QUANTITIES} | {*self.exclusions} - {*EXCLUSIONS}
        if unknown:
            raise InputError(f"biometry: no such field as {', '.join(sorted(unknown))}")
        try:
            object.__setattr__(self, "eye", parse_side(self.eye))
            for name, value in self.values.items():
                QUANTITIES[name].validate(value)
        except ValueError as error:
            raise InputError(f"biometry: {error}") from None

    @property
    def w2w_mm(self) -> float | None:
        """White-to-white, which sets a case's millimetre scale."""
        return self.values.get("w2w_mm")

    def to_batch(self) -> EyeBatch:
        values = {**self.values, **dict.fromkeys(self.exclusions, 1.0)}
        columns = {name: np.array([value], float) for name, value in values.items()}
        return EyeBatch(np.array([self.eye == "OS"]), columns)

    def to_form(self) -> dict[str, str]:
        """The inverse of `validate_form`."""
        numbers = {name: f"{value:.15g}" for name, value in self.values.items()}
        return {"eye": self.eye, **numbers, **dict.fromkeys(self.exclusions, "yes")}

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT_VERSION,
            "eye": self.eye,
            "values": dict(self.values),
            "exclusions": list(self.exclusions),
        }

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> "Biometry":
        try:
            check_format_version(record["format"], "biometry")
            return cls(record["eye"], dict(record["values"]), tuple(record["exclusions"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InputError("biometry: the record is damaged") from error

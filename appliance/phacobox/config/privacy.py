"""Frame regions with burned-in patient details, which exports blank."""

from collections.abc import Sequence
from datetime import date, datetime
from typing import Annotated

from pydantic import Field

from phacobox.config.base import ConfigSection

MIN_VALID_YEAR = 2025  # An earlier date means that the clock is not set.

UnitFraction = Annotated[float, Field(ge=0, le=1)]
# Left, top, width and height, as fractions of the frame.
Region = tuple[UnitFraction, UnitFraction, UnitFraction, UnitFraction]


class FormerRegion(ConfigSection):
    """A region that still applies to recordings made on or before `until`."""

    region: Region
    until: date


class PrivacySettings(ConfigSection):
    blank_regions: list[Region] = Field(default=[], max_length=20)
    former_regions: list[FormerRegion] = Field(default=[], max_length=200)

    def get_regions(self, started_at: datetime | None) -> list[Region]:
        """Return the regions to blank in a recording. An undated one gets all former regions."""
        day = started_at.astimezone().date() if started_at else date.min
        return self.blank_regions + [old.region for old in self.former_regions if day <= old.until]

    def compute_former_regions(self, marked: Sequence[Region], until: date) -> list[FormerRegion]:
        """Return the value of `former_regions` after `marked` replaces `blank_regions`."""
        dropped = [old for old in self.blank_regions if not _is_covered(old, marked)]
        kept = [
            old for old in self.former_regions if old.region not in dropped or old.until > until
        ]
        return kept + [FormerRegion(region=region, until=until) for region in dropped]

    def keep_removed_regions(self, previous: Sequence[Region]) -> "PrivacySettings":
        """Return a copy in which `previous` regions that are no longer marked are former ones."""
        today = date.today()
        until = today if today.year >= MIN_VALID_YEAR else date.max
        current = [old.region for old in self.former_regions if old.until >= until]
        before = self.model_copy(update={"blank_regions": previous})
        former = before.compute_former_regions([*self.blank_regions, *current], until)
        return self.model_copy(update={"former_regions": former})


def _is_covered(region: Region, regions: Sequence[Region]) -> bool:
    left, top, width, height = region
    return any(
        x <= left and y <= top and left + width <= x + w and top + height <= y + h
        for x, y, w, h in regions
    )

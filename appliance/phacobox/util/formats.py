"""The version check shared by every stored format."""

from phacobox.errors import InputError

FORMAT_VERSION = 1  # Raising it makes the previous release refuse the data after a rollback.


def check_format_version(version: int, source: object, supported: int = FORMAT_VERSION) -> None:
    """Raise InputError, naming `source`, if `version` is above `supported`."""
    if version > supported:
        raise InputError(
            f"{source}: written by a newer Phacobox (format {version}, supported: {supported}); "
            "update this one"
        )

"""Keeps a unit recording after an upgrade from 0.1.0, whose `auto` accepted unlisted devices."""

import logging
import re
from contextlib import suppress

from phacobox.capture.devices import find_devices
from phacobox.config.loader import SNAPSHOT_FILE, load_config, save_config
from phacobox.errors import InputError
from phacobox.storage.store import Store

# Matches every name that 0.1.0 excluded, so no device starts recording that did not before.
CAMERA_NAMES = re.compile(
    "cam|integrated|built-in|laptop|facing|facetime|vision|^hp |^asus |brio|kiyo", re.IGNORECASE
)

log = logging.getLogger(__name__)


def keep_previous_device(store: Store) -> None:
    """On the first start, name the only device that can have captured the stored cases."""
    directory = store.data_directory
    is_first_start = not (directory / SNAPSHOT_FILE).exists()
    if not is_first_start or load_config(directory).config.capture.device != "auto":
        return
    found = [d for d in find_devices() if d.is_automatic or not CAMERA_NAMES.search(d.name)]
    if len(found) == 1 and not found[0].is_automatic and store.has_captured_cases():
        with suppress(InputError, OSError):
            save_config(directory, {"capture": {"device": str(found[0].path)}})
            log.warning("capture.device is now %s, which `auto` no longer selects", found[0].path)

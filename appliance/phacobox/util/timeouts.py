"""PHACOBOX_PATIENCE multiplies every time-out, for a machine that is emulated or overloaded."""

import os

TIMEOUT_SCALE = float(os.environ.get("PHACOBOX_PATIENCE") or 1)

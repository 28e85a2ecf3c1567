"""Phacobox: cataract surgery video, analysed on the premises."""

import os

__version__ = "0.1.0"

# These libraries read the variables when first imported, and otherwise send telemetry.
os.environ.update(
    ORT_DISABLE_TELEMETRY="1", OPENVINO_TELEMETRY_OPTOUT="1", HF_HUB_DISABLE_TELEMETRY="1"
)

"""The [second_look] table: settings of flag verification by SAM 2 and the VLM."""

import os
from dataclasses import dataclass, field
from ipaddress import ip_address
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from phacobox.errors import InputError

SamSize = Literal["tiny", "small", "base-plus", "large", "off"]


def get_default_models_directory() -> Path:
    return Path(os.environ.get("PHACOBOX_MODELS") or Path.home() / ".local/share/phacobox/models")


@dataclass(frozen=True)
class VerificationSettings:
    models: Path = field(default_factory=get_default_models_directory)
    sam: SamSize = "tiny"
    whole_case: bool = False  # SAM 2 tracks every scored frame, not only the flagged segments.
    vlm: str = ""  # A GGUF directory within `models`, or "off". Empty selects the only one.
    vlm_url: str = ""  # An OpenAI-compatible server, used instead of local files.
    vlm_model: str = ""  # The model's name on that server.
    vlm_api_key: str = field(default="", repr=False)
    vlm_timeout_s: float = 300.0  # Per request.
    threads: int = 0  # 0 uses every core.

    def __post_init__(self) -> None:
        if self.vlm_url and not _is_secure_url(self.vlm_url):
            example = "such as https://host:8080/v1; http:// is allowed only on loopback"
            raise InputError(f"vlm_url must be an HTTPS address {example}")
        # Otherwise the HTTP client raises an error that quotes the key, and a report shows it.
        if not (self.vlm_api_key.isascii() and self.vlm_api_key.isprintable()):
            raise InputError("vlm_api_key must be one line of plain ASCII")
        if not 0 < self.vlm_timeout_s <= 3600 or self.threads < 0:
            raise InputError(
                "vlm_timeout_s must be above 0 and at most 3600, and threads at least 0"
            )


def _is_secure_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        if not url.hostname or url.port == 0 or "@" in url.netloc:
            return False
        if url.scheme == "http":  # ip_address raises ValueError for any other host name.
            return url.hostname == "localhost" or ip_address(url.hostname).is_loopback
        return url.scheme == "https"
    except ValueError:
        return False

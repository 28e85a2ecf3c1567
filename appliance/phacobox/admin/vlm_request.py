"""A request to use a VLM server, pending a teacher's approval."""

import secrets
from pathlib import Path

from pydantic import Field

from phacobox.storage.json_document import JsonDocument
from phacobox.storage.store import Store


class VlmServerRequest(JsonDocument):
    id: str = Field(default_factory=lambda: secrets.token_hex(8))
    by: str
    url: str
    model: str
    key: str


def get_request_file(store: Store) -> Path:
    return store.private_directory / "vlm-request.json"


def load_vlm_request(store: Store) -> VlmServerRequest | None:
    file = get_request_file(store)
    return VlmServerRequest.load(file) if file.exists() else None

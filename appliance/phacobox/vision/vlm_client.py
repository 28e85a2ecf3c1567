"""Queries a vision-language model, from GGUF files or on the hospital's server."""

import importlib.util
import json
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from phacobox.util.child_process import ChildProcess
from phacobox.util.files import compute_sha256
from phacobox.util.parallel import get_cpu_count
from phacobox.vision.vlm_worker import Json, LocalVlm, VlmQuery, VlmReply, VlmServer, serve_queries

PROJECTOR_PREFIX = "mmproj"


class VlmError(Exception):
    """The model gave no usable answer. The message completes "The VLM ...", and names no file."""


class VlmClient:
    """A context manager. `identity` changes whenever the weights do."""

    def __init__(self, source: LocalVlm | VlmServer, name: str, timeout_s: float) -> None:
        self.name = self.identity = name
        self._timeout_s = timeout_s
        self._worker = ChildProcess(serve_queries, quiet=True)
        try:
            self._served = self._exchange(source).served
        except BaseException:
            self.close()
            raise

    @classmethod
    def from_files(cls, directory: Path, threads: int, timeout_s: float) -> "VlmClient":
        files = sorted(directory.glob("*.gguf"), key=lambda x: x.name.startswith(PROJECTOR_PREFIX))
        if [file.name.startswith(PROJECTOR_PREFIX) for file in files] != [False, True]:
            raise VlmError("needs two GGUF files in its directory: a model and an mmproj")
        if not importlib.util.find_spec("llama_cpp"):
            raise VlmError("needs llama-cpp-python, which the `vlm` extra installs")
        model, projector = (str(file.resolve()) for file in files)
        checksums = " ".join(map(compute_sha256, files))
        vlm = cls(LocalVlm(model, projector, threads or get_cpu_count()), directory.name, timeout_s)
        vlm.identity = checksums
        return vlm

    @classmethod
    def from_server(cls, url: str, model: str, api_key: str, timeout_s: float) -> "VlmClient":
        vlm = cls(VlmServer(url.rstrip("/"), model, api_key), model, timeout_s)
        # llama.cpp names a model by its path, with either kind of slash.
        vlm.name = f"{PureWindowsPath(model or vlm._served[0]).name} on the hospital's server"
        vlm.identity = json.dumps([url.rstrip("/"), model, vlm._served])
        return vlm

    @property
    def is_alive(self) -> bool:
        return self._worker.is_alive

    def query_image(self, jpeg: bytes, prompt: str, fields: dict[str, Json]) -> dict[str, str]:
        """`fields` has the JSON schema of each string that the answer must contain."""
        schema = {"type": "object", "properties": fields, "required": list(fields)}
        reply = self._exchange(VlmQuery(jpeg, prompt, {**schema, "additionalProperties": False}))
        # A server may ignore the schema.
        with suppress(ValueError, KeyError, TypeError, RecursionError):
            answer = json.loads(reply.text, strict=False)
            if all(_matches_schema(answer[name], field) for name, field in fields.items()):
                return {name: answer[name][: x.get("maxLength")] for name, x in fields.items()}
        raise VlmError("gave an answer that does not follow the schema")

    def close(self) -> None:
        self._worker.close()

    def __enter__(self) -> "VlmClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _exchange(self, message: LocalVlm | VlmServer | VlmQuery) -> VlmReply:
        try:
            self._worker.send(message)
            if not (reply := self._worker.receive(self._timeout_s)).error:
                return reply
            failure = f"failed ({_strip_paths(reply.error)})"
        except TimeoutError:
            failure = f"did not answer within {self._timeout_s:g} s"
        except OSError:
            failure = "stopped: its files may be damaged, or too large for this machine's memory"
        self.close()
        raise VlmError(failure)


def _matches_schema(value: object, field: Json) -> bool:
    return isinstance(value, str) and value in field.get("enum", [value])


def _strip_paths(text: str) -> str:
    return " ".join(word for word in text.split() if "/" not in word).rstrip(":")

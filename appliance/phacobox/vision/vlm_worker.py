"""The child process that queries the VLM, so that a crash or a hang does not stop the caller."""

import base64
import json
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any, NamedTuple

from phacobox.util.child_process import Channel

Json = dict[str, Any]
CompleteChat = Callable[[Json, Json], Json]  # From a request body and the answer's schema.
CONTEXT_TOKENS, MAX_TOKENS = 2048, 160
MAX_RESPONSE_BYTES = 1 << 20
SERVER_OPTIONS: Json = {
    "chat_template_kwargs": {"enable_thinking": False},  # Reasoning would exhaust MAX_TOKENS.
    "cache_prompt": False,  # With the cache, an answer can depend on earlier requests.
}
OLLAMA_OPTIONS = {"reasoning_effort": "none"}  # Ollama ignores chat_template_kwargs.
HINTS = {401: ", so check the key", 404: ", so check the model's name, and that the URL ends in v1"}


class VlmQuery(NamedTuple):
    jpeg: bytes
    prompt: str
    schema: Json


class VlmReply(NamedTuple):
    text: str = ""
    served: tuple[str, ...] = ()  # In the first reply: the server's model names and weight IDs.
    error: str = ""


@dataclass(frozen=True)
class LocalVlm:
    model: str
    projector: str
    threads: int

    def connect(self) -> tuple[CompleteChat, list[str]]:
        from llama_cpp import Llama
        from llama_cpp.llama_chat_format import MTMDChatHandler

        llama = Llama(
            self.model,
            chat_handler=MTMDChatHandler(self.projector, verbose=False),
            n_ctx=CONTEXT_TOKENS,
            n_threads=self.threads,
            n_threads_batch=self.threads,
            n_gpu_layers=-1,
            flash_attn=True,
            verbose=False,
        )
        return lambda body, schema: llama.create_chat_completion(
            **body, repeat_penalty=1.0, response_format={"type": "json_object", "schema": schema}
        ), []


@dataclass(frozen=True)
class VlmServer:
    url: str
    model: str
    api_key: str = field(repr=False)

    def connect(self) -> tuple[CompleteChat, list[str]]:
        offered = {str(entry["id"]): entry for entry in self._request(f"{self.url}/models")["data"]}
        if not self.model and len(offered) != 1:
            raise ValueError(f"the server offers {len(offered)} models, so vlm_model must name one")
        named = [name for name in (self.model, f"{self.model}:latest") if name in offered]
        served = named[:1] or sorted(offered)
        if served and not any(_accepts_images(offered[name]) for name in served):
            raise ValueError("the server's model is text-only: it was started without its mmproj")
        ids, options = [x for name in served for x in _list_ids(offered[name])], SERVER_OPTIONS
        if not any(offered[name].keys() & {"meta", "root", "status"} for name in served):
            # Neither llama.cpp nor vLLM, some versions of which reject this option with 400.
            ids, options = self._list_ollama_digests(served), options | OLLAMA_OPTIONS

        def complete_chat(body: Json, schema: Json) -> Json:
            json_schema = {"name": "answer", "strict": True, "schema": schema}
            body |= options | {"model": self.model or served[0]}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
            return self._request(f"{self.url}/chat/completions", body)

        return complete_chat, served + ids

    def _list_ollama_digests(self, names: list[str]) -> list[str]:
        """Only Ollama's native API identifies weights, and shows that a model is a cloud proxy."""
        try:
            tags = self._request(f"{self.url.removesuffix('/v1')}/api/tags").get("models", [])
        except (ValueError, TypeError):  # Another kind of server.
            return []
        entries = [entry for entry in tags if entry.get("name") in names]
        if any(entry.get("remote_host") for entry in entries):
            raise ValueError("this is an Ollama cloud model, so images would leave the hospital")
        return sorted(str(entry.get("digest")) for entry in entries)

    def _request(self, url: str, body: Json | None = None) -> Json:
        # Without proxy and redirect handlers, images can reach only the configured address.
        opener = urllib.request.OpenerDirector()
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
        headers = {"Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        data = json.dumps(body).encode() if body else None
        while True:  # The parent enforces the timeout.
            with opener.open(urllib.request.Request(url, data, headers)) as response:
                if response.status == HTTPStatus.OK:
                    return dict(json.loads(response.read(MAX_RESPONSE_BYTES)))
            if response.status != HTTPStatus.SERVICE_UNAVAILABLE:  # 503: the model is loading.
                # The response body is omitted, because it can quote the key or the image.
                hint = HINTS.get(response.status, "")
                raise ValueError(f"the server answered with status {response.status}{hint}")
            time.sleep(1)


def _accepts_images(entry: Json) -> bool:
    """Only recent llama.cpp servers list the modalities."""
    return "image" in (entry.get("architecture") or {}).get("input_modalities", ["image"])


def _list_ids(entry: Json) -> list[str]:
    """Identify the weights behind an alias: by size in llama.cpp, and by path in vLLM."""
    # A llama.cpp router, whose entries have a status, gives the size only while a model is loaded.
    size = None if "status" in entry else (entry.get("meta") or {}).get("size")
    return [str(value) for value in (size, entry.get("root")) if value]


def _parse_choice(choice: Json) -> VlmReply:
    message, text = choice["message"], str(choice["message"].get("content") or "")
    reasoning = message.get("reasoning") or message.get("reasoning_content") or "<think>" in text
    if reasoning and choice.get("finish_reason") == "length":
        cause = f"it was still thinking after {MAX_TOKENS} tokens"
        return VlmReply(error=f"{cause}; choose a model whose reasoning mode can be disabled")
    return VlmReply(text)


def serve_queries(channel: Channel[VlmReply, LocalVlm | VlmServer | VlmQuery]) -> None:
    """The first message is the model, and all others are queries."""
    try:
        for message in channel:
            if not isinstance(message, VlmQuery):
                complete_chat, served = message.connect()
                channel.send(VlmReply(served=tuple(served)))
                continue
            # Always a data: URL, because llama-cpp-python downloads any other.
            url = "data:image/jpeg;base64," + base64.b64encode(message.jpeg).decode()
            image = {"type": "image_url", "image_url": {"url": url}}
            turn = {"role": "user", "content": [image, {"type": "text", "text": message.prompt}]}
            body = {"messages": [turn], "temperature": 0, "max_tokens": MAX_TOKENS}
            choice = complete_chat(body, message.schema)["choices"][0]
            channel.send(_parse_choice(choice))
    except Exception as error:  # The parent reports any failure, and continues without a VLM.
        channel.send(VlmReply(error=f"{type(error).__name__}: {error}"[:300]))

import shutil
import socket
import subprocess
import threading

import pytest
from tests.flag_fixtures import fetch_real_models, make_answer_json, run_vlm_server

from phacobox.analysis.verification.qualification import passes_colour_test
from phacobox.analysis.verification.qualification_examples import generate_synthetic_examples
from phacobox.config.verification import VerificationSettings
from phacobox.errors import InputError
from phacobox.surgery.complications.kinds import PROLAPSE
from phacobox.surgery.complications.verification_result import VlmAnswer
from phacobox.vision.vlm_client import VlmClient, VlmError
from phacobox.vision.vlm_prompts import query_complication
from phacobox_models.pinned_models import TEST_VLM


def connect_client(server, model="", timeout_s=120):
    return VlmClient.from_server(server.url, model, "secret", timeout_s)


def test_request_has_image_schema_and_api_key():
    with (
        run_vlm_server(lambda _, jpeg: make_answer_json("no", "low", jpeg.decode())) as server,
        connect_client(server) as vlm,
    ):
        assert query_complication(vlm, PROLAPSE, b"seen\x1b[2J") == VlmAnswer(
            "no", "low", "seen [2J"
        )
    ((headers, request),) = server.requests
    assert (headers["Authorization"], request["model"]) == ("Bearer secret", "scripted")
    schema = request["response_format"]["json_schema"]["schema"]
    assert schema["required"] == ["verdict", "confidence", "reason"]
    assert request["chat_template_kwargs"] == {"enable_thinking": False}


def test_invalid_answer_is_rejected_and_client_stays_usable():
    bad = [
        "Yes.",
        "[]",
        None,
        make_answer_json("maybe"),
        make_answer_json("yes", reason=7),
        '{"verdict": "yes"}',
    ]
    answers = iter([*bad, make_answer_json("yes", reason="x" * 999)])
    with run_vlm_server(lambda *_: next(answers)) as server, connect_client(server) as vlm:
        for _ in bad:
            with pytest.raises(VlmError, match="schema"):
                query_complication(vlm, PROLAPSE, b"")
        assert query_complication(vlm, PROLAPSE, b"").reason == "x" * 140


def test_a_model_that_hangs_is_stopped():
    released = threading.Event()
    with run_vlm_server(lambda *_: released.wait()) as server, connect_client(server) as vlm:
        vlm._timeout_s = 0.5  # Set late, because starting a process can take longer.
        with pytest.raises(VlmError, match=r"within 0\.5 s"):
            query_complication(vlm, PROLAPSE, b"")
        assert not vlm.is_alive
        released.set()


def test_neither_a_redirect_nor_a_proxy_is_followed(monkeypatch):
    with run_vlm_server(None) as server, run_vlm_server(None) as proxy:
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/v1"))
        monkeypatch.setenv("no_proxy", "")
        server.status = 302
        with pytest.raises(VlmError, match="status 302"):
            connect_client(server)
    assert (server.paths, proxy.paths) == (["/v1/models"], [])


def test_another_model_behind_the_same_address_is_another_identity():
    with run_vlm_server(None) as server:
        with connect_client(server, "any") as before:
            server.models = ["one", "two"]
        with connect_client(server, "any") as after:
            assert before.identity != after.identity
        with pytest.raises(VlmError, match="must name one"):
            connect_client(server)


def test_other_weights_under_the_same_alias_are_another_identity():
    identities = []
    with run_vlm_server(None) as server:
        server.models = [r"C:\Users\someone\model.gguf"]
        routed = {"status": {}}, {"status": {}, "meta": {"size": 5}}
        for server.about in ({"meta": {"size": 5}}, {"meta": {"size": 3}}, *routed):
            with connect_client(server) as vlm:
                identities.append(vlm.identity)
    assert identities[0] != identities[1] and identities[2] == identities[3]
    assert vlm.name == "model.gguf on the hospital's server"


def test_ollama_weights_are_identified_by_digest():
    identities = []
    with run_vlm_server(None) as server:
        server.models = ["eyes:latest", "other:latest"]
        for digest in ("aaa", "aaa", "bbb"):
            server.ollama_tags = [{"name": "eyes:latest", "digest": digest}]
            with connect_client(server, "eyes") as vlm:
                identities.append(vlm.identity)
            server.models.append(f"unrelated-{len(identities)}")
    assert identities[0] == identities[1] != identities[2]


def test_ollama_cloud_model_is_rejected():
    with run_vlm_server(None) as server:
        server.ollama_tags = [{"name": "scripted", "digest": "aaa", "remote_host": "cloud"}]
        with pytest.raises(VlmError, match="would leave the hospital"):
            connect_client(server)


@pytest.mark.parametrize("about, expected", [({}, "none"), ({"root": "vllm/weights"}, None)])
def test_reasoning_is_disabled_and_exhausted_tokens_are_reported(about, expected):
    choice = {"message": {"content": "", "reasoning": "Let me"}, "finish_reason": "length"}
    with run_vlm_server(lambda *_: choice) as server:
        server.about = about
        with connect_client(server) as vlm, pytest.raises(VlmError, match="still thinking"):
            query_complication(vlm, PROLAPSE, b"")
    assert server.requests[0][1].get("reasoning_effort") == expected


def test_a_server_that_is_still_loading_is_waited_for():
    with run_vlm_server(lambda *_: make_answer_json("no")) as server:
        server.first = [503]
        with connect_client(server) as vlm:
            assert query_complication(vlm, PROLAPSE, b"").verdict == "no"


def test_wrong_api_key_and_text_only_model_are_reported():
    with run_vlm_server(None) as server:
        server.first, server.about = [401], {"architecture": {"input_modalities": ["text"]}}
        for cause in ("check the key", "without its mmproj"):
            with pytest.raises(VlmError, match=cause):
                connect_client(server)


def test_files_without_a_projector_are_rejected(tmp_path):
    (tmp_path / "model.gguf").touch()
    with pytest.raises(VlmError, match="mmproj"):
        VlmClient.from_files(tmp_path, 1, 1)


@pytest.mark.parametrize(
    "url", ["file:///etc", "host:8080", "http://", "http://host:port", "http://a:b@host"]
)
def test_an_address_must_be_http(url):
    with pytest.raises(InputError, match="vlm_url"):
        VerificationSettings(vlm_url=url)


@pytest.mark.slow
def test_a_damaged_projector_gives_no_answer(request, tmp_path):
    pytest.importorskip("llama_cpp")
    (tmp_path / "model.gguf").symlink_to(
        fetch_real_models(request.config) / TEST_VLM / "model.gguf"
    )
    (tmp_path / "mmproj.gguf").write_bytes(b"GGUF")
    with VlmClient.from_files(tmp_path, 0, 600) as vlm, pytest.raises(VlmError) as error:
        passes_colour_test(vlm, 1)
    assert str(tmp_path) not in str(error.value)


@pytest.mark.slow
def test_a_real_llama_cpp_server(request):
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp's llama-server is not on the PATH")
    directory = fetch_real_models(request.config) / TEST_VLM
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    options = f"--host 127.0.0.1 --port {port} -c 2048 --api-key secret --no-warmup -m".split()
    command = [
        "llama-server",
        *options,
        directory / "model.gguf",
        "--mmproj",
        directory / "mmproj.gguf",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert any("listening" in line for line in server.stderr)
            threading.Thread(target=server.stderr.read, daemon=True).start()
            with VlmClient.from_server(f"http://127.0.0.1:{port}/v1", "", "secret", 900) as vlm:
                assert passes_colour_test(vlm, 2)
                assert query_complication(
                    vlm, PROLAPSE, generate_synthetic_examples()[1].jpeg
                ).reason
        finally:
            server.kill()

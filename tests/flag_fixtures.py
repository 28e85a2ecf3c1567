"""Eyes with synthetic complications, a mock VLM server, and the real models."""

import base64
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import cv2
import numpy as np
import pytest

from phacobox.analysis.verification.qualification import (
    COLOURS,
    REVIEWED,
    Qualification,
    QualificationCounts,
    save_qualification,
)
from phacobox.analysis.verification.qualification_examples import save_reviewed_example
from phacobox.simulator.renderer import EyeRenderer
from phacobox.simulator.scenario import SimulatedScene
from phacobox.simulator.signs import MaskedEye, SignSpec, draw_sign
from phacobox.surgery.complications.kinds import KINDS
from phacobox.video.images import encode_jpeg
from phacobox.video.writer import open_video_writer
from phacobox.vision.vlm_client import VlmClient

FPS = 5
SIGN_SPANS_S = dict(zip(KINDS, [(2, 5), (6, 9), (10, 13)], strict=True))


def make_simulated_eye(seed=0, tools=(), size=(640, 360)):
    return MaskedEye.from_rendered(
        EyeRenderer(seed, size).render(SimulatedScene(np.zeros(2), 0.0, tuple(tools)))
    )


def render_sign(eye, kind, seed=0):
    return draw_sign(eye, SignSpec(kind, 0.8, 0.8), np.random.default_rng(seed))


def write_complicated_case(file):
    """14 s of a swaying eye, which shows each sign in its span of SIGN_SPANS_S."""
    eye = make_simulated_eye()
    drawn = {span: render_sign(eye, kind) for kind, span in SIGN_SPANS_S.items()}
    with open_video_writer(file, (640, 360)) as write:
        for time_s in np.arange(14 * FPS) / FPS:
            rgb = next((x for span, x in drawn.items() if span[0] <= time_s < span[1]), eye.rgb)
            write(np.roll(rgb, round(12 * np.sin(time_s)), axis=1), time_s)
    return file


def make_answer_json(verdict, confidence="high", reason="As I see it."):
    return json.dumps({"verdict": verdict, "confidence": confidence, "reason": reason})


def add_colour_vision(answer_prompt):
    """Return a model that passes the colour test and sends other prompts to `answer_prompt`."""

    def answer(question, jpeg):
        if "colour" not in question:
            return answer_prompt(question, jpeg)
        middle = cv2.imdecode(np.frombuffer(jpeg, np.uint8), cv2.IMREAD_COLOR_RGB)[256, 256]
        nearest = min(COLOURS, key=lambda name: np.abs(np.array(COLOURS[name]) - middle).sum())
        return json.dumps({"colour": nearest})

    return answer


def mark_qualified(directory, server):
    """Qualify the model of `server` for all kinds."""
    tallies = [QualificationCounts(REVIEWED, kind, 10, 10, 10, 10) for kind in KINDS]
    with VlmClient.from_server(server.url, "", "", 120) as vlm:
        save_qualification(directory, vlm.identity, Qualification(True, tallies))


def write_reviewed_cases(directory, kind, present, case_count=10):
    """Give each case a distinct uniform image: light for a positive, dark for a negative."""
    cases = [directory / f"{present}-{index}" for index in range(case_count)]
    for index, case in enumerate(cases):
        jpeg = encode_jpeg(np.full((64, 64, 3), 150 * present + 8 * index, np.uint8))
        save_reviewed_example(case, kind, 12.0, jpeg, present)
    return cases


class _VlmRequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        if self.path == "/api/tags":
            return self._reply({"models": self.server.ollama_tags})
        return self._reply(
            {"data": [{"id": name, **self.server.about} for name in self.server.models]}
        )

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((dict(self.headers), request))
        image, question = request["messages"][0]["content"]
        jpeg = base64.b64decode(image["image_url"]["url"].split(",")[1])
        text = self.server.answer(question["text"], jpeg)
        self._reply(
            {"choices": [text if isinstance(text, dict) else {"message": {"content": text}}]}
        )

    def _reply(self, body):
        self.send_response(self.server.first.pop() if self.server.first else self.server.status)
        self.send_header("Location", f"{self.server.url}/elsewhere")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@contextmanager
def run_vlm_server(answer):
    """An OpenAI-compatible server on loopback, whose model is `answer(question, jpeg)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _VlmRequestHandler) as server:
        server.answer, server.models, server.status = answer, ["scripted"], 200
        server.requests, server.paths, server.first, server.about = [], [], [], {}
        server.ollama_tags = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def fetch_real_models(config):
    """SAM 2 tiny and the test VLM, fetched once into $PHACOBOX_TEST_MODELS or pytest's cache."""
    pytest.importorskip("transformers")
    from filelock import FileLock

    from phacobox_models import download, pinned_models

    directory = Path(os.environ.get("PHACOBOX_TEST_MODELS") or config.cache.mkdir("models"))
    with FileLock(directory / ".lock"):
        download.fetch_models(directory, "tiny", pinned_models.TEST_VLM)
    return directory

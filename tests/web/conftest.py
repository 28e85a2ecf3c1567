import base64
import json
import re
import shutil
import socketserver
import threading
from contextlib import contextmanager
from datetime import datetime, timedelta, timezone

import cv2
import pytest
from flask.testing import FlaskClient
from playwright.sync_api import expect, sync_playwright
from tests.web.browser import NO_GPU, OFFLINE, TIMEOUT_MS
from werkzeug.security import generate_password_hash

from phacobox.admin.accounts import AccountStore
from phacobox.cases.importer import import_recording
from phacobox.cases.job_handlers import JobRunner
from phacobox.config.schema import Config
from phacobox.service.ipc.messages import CaptureStatus, LiveStatus, Status
from phacobox.service.link import open_socket_address
from phacobox.storage.annotations import ANNOTATIONS_FILE, CaseAnnotations, StepAnnotation
from phacobox.storage.case import CASE_FILE
from phacobox.storage.store import Store
from phacobox.surgery.result_schema import OBSERVATIONS_FILE, RESULT_FILE
from phacobox.util.ids import generate_id
from phacobox.web.app import create_app
from phacobox.web.server import WebServer

PASSWORD = "a few unrelated words"
ACCOUNTS = {"Teacher": "teacher", "Trainee": "trainee", "Fellow": "trainee", "Engineer": "engineer"}
FIRST_DAY = datetime(2026, 3, 2, 12, tzinfo=timezone.utc)


@pytest.fixture(scope="session")
def analysed_case(tmp_path_factory, simulated_video, simulated_observations):
    """A case directory with the scenario's true steps, so that no test depends on the model."""
    store = Store(tmp_path_factory.mktemp("analysed"))
    steps = [StepAnnotation(step=n, start_s=a, end_s=b) for n, a, b in simulated_video.script.steps]
    case_id = import_recording(
        store, [simulated_video.file], CaseAnnotations(steps=steps, teacher_fields=[])
    )
    simulated_observations.save(store.get_case_directory(case_id).path / OBSERVATIONS_FILE)
    jobs = JobRunner(store, Config())
    for job in ("video", "erase", "report"):
        jobs.run_job(case_id, job)
    return store.get_case_directory(case_id)


class FormClient(FlaskClient):
    """Posts forms as site.js does."""

    token = ""

    def get_text(self, url, **options):
        response = self.get(url, **options)
        assert response.status_code == 200, response.text
        return response.text

    def post_form(self, url, status=200, **form):
        page = "/login" if url.startswith("/login") else "/account"
        if page == "/login" or not self.token:
            self.token = re.search(r'name="csrf_token" value="(.+?)"', self.get_text(page))[1]
        headers = {"X-Requested-With": "script", "X-CSRFToken": self.token}
        response = self.post(url, data=form, headers=headers)
        self.token = "" if page == "/login" else self.token
        assert status in (None, response.status_code), response.text
        return response

    def post_rejected(self, url, status=400, **form):
        return self.post_form(url, status, **form).json["error"]

    def create_token(self, scope):
        self.post_form("/account/tokens", label="test", scope=scope)
        return {
            "Authorization": "Bearer "
            + re.search(r"phacobox_[\w-]{43}", self.get_text("/account"))[0]
        }


class SiteHarness:
    password = PASSWORD

    def __init__(self, app, template):
        self.app, self.context, self._template = app, app.extensions["context"], template
        self.store, self._days, self._clients = self.context.store, 0, {}
        app.testing, app.test_client_class = True, FormClient

    def add_accounts(self):
        password_hash = generate_password_hash(PASSWORD, "scrypt:1024:8:1")
        with AccountStore(self.store).edit_accounts() as account_list:
            for name, role in ACCOUNTS.items():
                account_list.add_account(name, role).password = password_hash
        return self

    def sign_in(self, name, password=PASSWORD):
        client = self.app.test_client()
        client.post_form("/login", 303, username=name, password=password)
        return client

    def __getitem__(self, name):
        if name not in self._clients:
            self._clients[name] = self.sign_in(name)
        return self._clients[name]

    def add_case(self, flags=(), durations=None, **annotations):
        """Dated a day after the last. A new report resets `flags` and `durations`."""
        case, template = self._template.load_case(), self._template
        case.id, case.todo, case.fingerprint = generate_id(), [], ""
        case.started_at = FIRST_DAY + timedelta(days=self._days)
        self._days += 1
        directory = shutil.copytree(template.path, self.store.cases_directory / case.id)
        case.save(directory / CASE_FILE)
        CaseAnnotations(**template.load_annotations().model_dump() | annotations).save(
            directory / ANNOTATIONS_FILE
        )
        result = template.load_result()
        flag = {
            "verdict": "unverified",
            "vlm": None,
            "frame_s": 0.0,
            "score": 1.0,
            "sam_score": None,
            "reason": "A bulge.",
        }
        result["flags"] = [flag | {"kind": k, "start_s": a, "end_s": b} for k, a, b in flags]
        for row in result["step_metrics"]:
            row["duration_s"] = (durations or {}).get(row["step"], row["duration_s"])
        (directory / RESULT_FILE).write_text(json.dumps(result))
        self.store.index.update_cases(case.id)
        return case.id

    def load_annotations(self, case_id):
        return self.store.get_case_directory(case_id).load_annotations()

    def load_result(self, case_id):
        return self.store.get_case_directory(case_id).load_result()

    def list_events(self):
        return self.context.audit.find_events(1000)[0][::-1]


@pytest.fixture
def make_site(analysed_case):
    return lambda app: SiteHarness(app, analysed_case)


@pytest.fixture
def bare_site(tmp_path, make_site):
    return make_site(create_app(tmp_path / "data"))


@pytest.fixture
def site(bare_site):
    return bare_site.add_accounts()


class FakeService:
    """Serves the control socket like `phacobox serve`, with a status that the test sets."""

    def __init__(self, store, jpeg, start_case):
        self.status = Status(
            healthy=True, capture=CaptureStatus(signal="live"), live=LiveStatus(ready=True)
        )
        self.store, self.jpeg, self.commands, self._start_case = store, jpeg, [], start_case

    def handle_message(self, what, command=None, case_id=None):
        if what == "command":
            self.commands.append(command)
            if command in ("start", "stop"):
                self.status.live.case_id = self._start_case() if command == "start" else None
            return True
        preview = base64.b64encode(self.jpeg).decode()
        return preview if what == "preview" else self.status.model_dump(mode="json")

    @contextmanager
    def serve(self):
        handle_message = self.handle_message

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                response = handle_message(**json.loads(self.rfile.readline()))
                self.wfile.write(json.dumps(response).encode() + b"\n")

        with open_socket_address(self.store.data_directory) as address:
            server = socketserver.UnixStreamServer(address, Handler)
        with server:
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
            yield self
            server.shutdown()


@pytest.fixture
def service(site, simulated_video):
    rgb = simulated_video.painter.render(simulated_video.script.get_scene(20)).rgb
    jpeg = cv2.imencode(".jpg", rgb[..., ::-1])[1].tobytes()
    with FakeService(site.store, jpeg, site.add_case).serve() as service:
        yield service


@pytest.fixture(scope="module")
def chromium():
    """The system's Chromium if it is installed, otherwise Playwright's."""
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        executable = shutil.which("chromium") or shutil.which("chromium-browser")
        yield playwright.chromium.launch(executable_path=executable, args=OFFLINE + NO_GPU)


@pytest.fixture
def page(chromium, bare_site):
    """A tab on the real server. Script errors, CSP violations and external requests fail."""
    server = WebServer(bare_site.store.data_directory, "127.0.0.1", 0)
    server.app = bare_site.app
    server.start_listening()
    threading.Thread(target=server.serve, daemon=True).start()
    errors, local = [], (server.url, f"blob:{server.url}", "data:")
    viewport = {"width": 1280, "height": 900}
    with chromium.new_context(base_url=server.url, viewport=viewport) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("dialog", lambda dialog: dialog.accept())
        context.on("weberror", lambda event: errors.append(event.error))
        context.on("console", lambda log: "Security Policy" in log.text and errors.append(log.text))
        context.on("request", lambda sent: sent.url.startswith(local) or errors.append(sent.url))
        context.on("response", lambda response: response.status < 500 or errors.append(response))
        yield context.new_page()
    server.stop()
    assert errors == []

"""Dependencies store and send no telemetry. Each test observes the files or the requests of a new process."""

import hashlib
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.servers import reserve_port

REPOSITORY = "example/classifier"
# onnxruntime samples about 1% of sessions, so 2,000 of them all go unrecorded with a probability of 2e-9.
OPEN_SESSIONS = """
from onnx import parser
model = parser.parse_model('<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) {y = Add(x, x)}')
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
for _ in range(2_000):
    onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
"""
IMPORT_IN_CHILD_PROCESS = "import subprocess, sys; subprocess.check_call([sys.executable, '-c', 'import onnxruntime'])"
DOWNLOAD_FILE = f"huggingface_hub.hf_hub_download({REPOSITORY!r}, 'config.json')"


@pytest.fixture
def run_python(tmp_path):
    """Run Python with `tmp_path` as its home directory, in a minimal environment.

    The environment is not inherited, because it has the opt-outs that importing scoreline set in this process, and
    because onnxruntime disables its own telemetry where `CI` is set.
    """
    environment = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    # No server listens at the proxy's address, so a process that has telemetry enabled cannot upload anything.
    environment |= {"HOME": str(tmp_path), "https_proxy": f"http://127.0.0.1:{reserve_port()}", "no_proxy": "127.0.0.1"}

    def run(*arguments, **variables):
        command = [sys.executable, *arguments]
        result = subprocess.run(
            command, env=environment | variables, cwd=tmp_path, capture_output=True, text=True, timeout=300
        )
        assert result.returncode == 0, result.stderr

    return run


def list_onnxruntime_files(home_directory):
    return {path.name for path in home_directory.glob("**/.onnxruntime/*")}


def count_queued_events(home_directory):
    (path,) = home_directory.glob("**/.onnxruntime/onnxruntime.db")
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT count(*) FROM events").fetchone()[0]


def test_onnxruntime_alone_stores_a_device_id_and_session_events(run_python, tmp_path):
    """The control: if this fails, the other onnxruntime tests no longer observe its telemetry."""
    run_python("-c", f"import onnxruntime{OPEN_SESSIONS}")
    assert "deviceid" in list_onnxruntime_files(tmp_path)
    assert count_queued_events(tmp_path) > 1


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param(["-m", "scoreline", "predict", "It works."], id="command"),
        pytest.param(["-c", "import scoreline; scoreline.Scorer().score(['It works.'])"], id="scorer"),
        pytest.param(["-c", "import scoreline_training, onnxruntime"], id="training"),
        pytest.param(["-c", f"import scoreline; {IMPORT_IN_CHILD_PROCESS}"], id="child-process"),
    ],
)
def test_onnxruntime_stores_no_telemetry(run_python, tmp_path, arguments):
    run_python(*arguments)
    assert list_onnxruntime_files(tmp_path) == set()


def test_onnxruntime_imported_before_scoreline_queues_no_session_events(run_python, tmp_path):
    run_python("-c", f"import onnxruntime, scoreline{OPEN_SESSIONS}")
    assert count_queued_events(tmp_path) == 1  # ProcessInfo, which the application's own import queued


class HubHandler(BaseHTTPRequestHandler):
    """Serves the files of `REPOSITORY` from `directory`, and appends each (path, user agent) to `requests`."""

    def __init__(self, directory, requests, *arguments):
        self.directory, self.requests = directory, requests
        super().__init__(*arguments)

    def do_GET(self):
        self.requests.append((self.path, self.headers["User-Agent"]))
        path = self.directory / self.path.rpartition("/")[2]
        exists = self.path.startswith(f"/{REPOSITORY}/resolve/") and path.is_file()
        content = path.read_bytes() if exists else b""
        self.send_response(200 if exists else 404)
        self.send_header("Content-Length", str(len(content)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        if not exists:
            self.send_header("X-Error-Code", "EntryNotFound")
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def record_hub_requests(run_python, tmp_path):
    """Run Python code against a mock hub that serves `tmp_path`, and return its (path, user agent) pairs."""
    requests = []
    (tmp_path / "config.json").write_text("{}")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(HubHandler, tmp_path, requests)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def record(code):
            run_python("-c", code, HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}")
            return requests

        yield record
        server.shutdown()


@pytest.mark.parametrize(
    ("imports", "expect_telemetry"),
    [
        pytest.param("huggingface_hub", True, id="control"),
        pytest.param("scoreline_training, huggingface_hub", False, id="imported-later"),
        pytest.param("huggingface_hub.constants, scoreline_training", False, id="imported-first"),
    ],
)
def test_a_hub_download_reports_nothing_about_the_machine(record_hub_requests, imports, expect_telemetry):
    requests = record_hub_requests(f"import {imports}; {DOWNLOAD_FILE}")
    assert requests
    assert any(not path.startswith(f"/{REPOSITORY}/") for path, _ in requests) == expect_telemetry
    assert any("torch/" in user_agent for _, user_agent in requests) == expect_telemetry


def test_loading_pytorch_weights_requests_no_safetensors_conversion(record_hub_requests):
    requests = record_hub_requests(f"""
import scoreline_training, torch, transformers
config = transformers.BertConfig(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
config.save_pretrained(".")
torch.save(transformers.BertModel(config).state_dict(), "pytorch_model.bin")
transformers.BertModel.from_pretrained({REPOSITORY!r})
""")
    paths = [path for path, _ in requests]
    assert any(path.endswith("/pytorch_model.bin") for path in paths)
    assert f"/api/models/{REPOSITORY}" not in paths  # the first request of a conversion

import http.server
import os
import subprocess
import sys
import threading

SCRIPT = """
import time
from crec_jax.pretrained.hub import HubModel
from input_pipeline.errors import InputError

time.sleep = lambda seconds: None  # Between the client's retries.
try:
    HubModel("some/model")
except InputError as error:
    print(error)
"""


class BreakingHub(http.server.BaseHTTPRequestHandler):
    """Lists a model without small files, and hangs up on every download of its weights."""

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", '"weights"')
        self.send_header("Content-Length", "1000")
        self.end_headers()

    def do_GET(self):
        if not self.path.startswith("/api/"):
            return self.do_HEAD()
        self.send_response(200)
        self.end_headers()
        model = b'{"id": "some/model", "sha": "%s", "siblings": []}' % (b"a" * 40)
        return self.wfile.write(b"[]" if "/tree/" in self.path else model)


def test_a_download_that_keeps_breaking_is_a_message(tmp_path):
    with http.server.HTTPServer(("127.0.0.1", 0), BreakingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        done = subprocess.run(
            [sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert "peer closed connection" in done.stdout, done.stderr
    assert "Check the name and the connection" in done.stdout

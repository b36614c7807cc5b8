import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread

import pytest

HELD, LISTED = "a" * 40, "b" * 40


@pytest.fixture
def mirror(project):
    """Serves these files of one commit, while its description of the model names another."""
    files = {}

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            pages = {f"/o/m/resolve/{at}/{name}": data for name, data in files.items() for at in ("main", HELD)}
            tree = [{"type": "file", "path": name, "size": len(data), "oid": HELD} for name, data in files.items()]
            pages[f"/api/models/o/m/tree/{HELD}"] = json.dumps(tree).encode()
            pages["/api/models/o/m/revision/main"] = json.dumps({"id": "o/m", "sha": LISTED}).encode()
            body = pages.get(path, b"")
            self.send_response(200 if path in pages else 404)
            headers = {"ETag": hashlib.sha256(body).hexdigest(), "X-Repo-Commit": HELD, "Content-Length": len(body)}
            for name, value in (headers if path in pages else headers | {"X-Error-Code": "EntryNotFound"}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        yield files, {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(project / "hub")}
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "names"),
    [
        ("o/m", ["config.json", "model.safetensors"]),
        ("o/m", ["adapter_config.json", "adapter_model.safetensors"]),
        ("o/m/q4/model.gguf", ["q4/model.gguf"]),
    ],
)
def test_a_model_comes_from_the_commit_that_its_files_name_and_is_then_found_offline(source, names, mirror):
    files, env = mirror
    files |= {name: name.encode() for name in names}
    program = (
        "from slmgate.backends.checkpoint import locate; from slmgate.settings import Place; "
        f"print(locate({source!r}, Place()))"
    )
    for offline in "01":
        variables = os.environ | env | {"HF_HUB_OFFLINE": offline}
        done = subprocess.run([sys.executable, "-c", program], env=variables, text=True, capture_output=True)
        assert (done.returncode, done.stderr) == (0, "")  # A pipe gets no progress bar.
        found = Path(done.stdout.strip())
        folder = found if found.is_dir() else found.parents[1]
        assert folder.name == HELD
        assert {name: (folder / name).read_bytes() for name in names} == files

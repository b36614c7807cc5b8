import subprocess

import psutil

from slmgate.backends.served.local import LocalServer


def test_a_file_that_was_written_just_before_the_server_started_is_the_one_that_it_holds(project):
    for _ in range(50):
        (weights := project / "model.gguf").write_text("weights")
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as server:
            assert LocalServer(psutil.Process(server.pid), [], "LLAMA_").still_holds([weights])

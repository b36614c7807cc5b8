"""Children end with us, also on the path for systems without process groups."""

import importlib
import subprocess
import sys

import psutil
import pytest

from slmgate.backends import child
from slmgate.backends.embedded.process import Worker

PARENT = """
import subprocess, sys
child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
print(child.pid, flush=True)
child.wait()
"""


def has_ended(pid):
    try:
        process = psutil.Process(pid)
        return not psutil.wait_procs([process], 0.1)[1] or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize("groups", [True, False])
@pytest.mark.parametrize("ending", ["stopped", "our pipe closes"])
def test_a_child_and_its_children_end(monkeypatch, groups, ending):
    monkeypatch.setattr(child, "HAS_PROCESS_GROUPS", groups)
    process = child.start_child([sys.executable, "-c", PARENT], stdout=subprocess.PIPE)
    grandchild = int(process.stdout.readline())
    if ending == "our pipe closes":
        child._watchers[process.pid].stdin.close()
        process.wait(30)
        child._watchers.pop(process.pid).wait()
        process.stdout.close()
    child.stop_child(process)
    assert process.returncode < 0
    assert any(has_ended(grandchild) for _ in range(100))


def test_what_a_worker_prints_does_not_disturb_its_replies():
    worker = Worker("worker", importlib.import_module, "os")
    try:
        assert worker.call("write", 1, b"a library's banner\n") == 19
        assert worker.call("read", 0, 1) == b""
    finally:
        worker.close()

"""Status 1 means a block, so no crash may end with it."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys, slmgate.api.ledger, slmgate.__main__
def crash(**_):
    raise {}
slmgate.api.ledger.decisions = crash
sys.argv = ["slmgate", "decisions"]
slmgate.__main__.main()
"""


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["EOFError", "BrokenPipeError(32, 'gone')", "SystemExit('why')", "BaseException"])
def test_a_crash_exits_3(project, fault):
    done = subprocess.run([sys.executable, "-c", PROGRAM.format(fault)], capture_output=True, text=True)
    assert done.returncode == 3 and any(word in done.stderr for word in (fault.partition("(")[0], "why"))

"""A real llama-server and a runner on a target: a board behind a real sshd, and a phone behind a stand-in for adb."""

import hashlib
import shutil
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest
from msgspec.structs import replace
from support import targets
from support.asking import answers, ask
from support.server import Server
from support.targets import AWKWARD, require, script, until
from support.tiny_gguf import tiny_gguf

import slmgate
from slmgate.backends import target as link
from slmgate.backends.llama_server import LlamaServer, LlamaServerSettings
from slmgate.backends.machine import Machine, this_machine
from slmgate.backends.served.client import Client
from slmgate.backends.target import Remote, Target
from slmgate.backends.target_files import program_there, put_gguf
from slmgate.errors import BackendError, ConfigError, OutOfMemoryError, UsageError
from slmgate.results import Condition
from slmgate.runs.workspace import Workspace
from slmgate.settings import Place

pytestmark = pytest.mark.weights

FLAGS = "--threads 1 --no-warmup --fit off"
QUICK = {"timed_requests": 2, "noise_examples": 0, "context_examples": 0, "sustained_seconds": 0}
RUNNER = """
printf '{"slmgate": 1, "runtime": {"sh": "1"}, "weights_sha256": "%s"}\\n' "$(sha256sum <"$1" | cut -c-64)"
while read -r line; do
  id=${line#*:}
  times='"first_token_seconds": 0.25, "last_token_seconds": 1.25, "completion_tokens": 11'
  printf '{"id": %s, "text": "%s", %s}\\n' "${id%%,*}" "$(cat "$1")" "$times"
done
"""


@pytest.fixture(params=["board", "phone"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def weights(project):
    return tiny_gguf(project / f"{AWKWARD}.gguf")


@pytest.fixture
def served(configure, echoes, weights):
    """Writes a project whose model `m` is a GGUF on the device."""
    require("llama-server")

    def write(device, examples=4, max_tokens=4, measuring=None, **keys):
        echoes(examples)
        model = {
            "source": weights.name,
            "target": device.address,
            "flags": FLAGS,
            "retries": 0,
        }
        task = {"data": "data.jsonl", "decoding": {"max_tokens": max_tokens}}
        configure(models={"m": model | keys}, tasks={"t": task}, device=QUICK | (measuring or {}))

    return write


@pytest.fixture
def runner(configure, echoes, project):
    """Writes a project whose model `m` is a shell script that answers with the content of its weights."""

    def write(device, **measuring):
        echoes(2)
        script(project / "my runner", RUNNER)
        (project / AWKWARD).write_text("q 0")
        source = subprocess.list2cmdline(["./my runner", AWKWARD])
        model = {"backend": "command", "source": source, "target": device.address}
        configure(models={"m": model}, tasks={"t": {"data": "data.jsonl"}}, device=QUICK | measuring)

    return write


def connected(device):
    return closing(Target(device.address, Place()))


def server_on(device, weights, **keys):
    require("llama-server")
    settings = LlamaServerSettings(source=str(weights), target=device.address, retries=0, **{"flags": FLAGS} | keys)
    return closing(LlamaServer(settings, Place()))


def manifest_of(run):
    with Workspace() as project:
        return next(header.manifest for header in project.store.headers() if header.id == run.id)


def test_a_server_on_the_loopback_answers_as_a_local_one_does_and_ends_with_us(device, weights, project):
    (project / f"{AWKWARD}.jinja").write_text("{{ messages[-1].content }}!")
    flags = (*FLAGS.split(), "--parallel", "2", "--jinja", "--chat-template-file", f"{AWKWARD}.jinja")
    requests = [ask(f"question {n}", max_tokens=8) for n in range(3)]
    with closing(LlamaServer(LlamaServerSettings(source=str(weights), flags=flags), Place())) as local:
        expected, here = [answer.text for answer in answers(local, requests)], local.identity()
    with server_on(device, weights, flags=flags) as server:
        assert [answer.text for answer in answers(server, requests)] == expected
        listening = [one.laddr.ip for one in device.server().net_connections() if one.status == psutil.CONN_LISTEN]
        there = server.identity()
        assert server.render(requests[0]).text == "question 0!"
    assert listening == ["127.0.0.1"] and not device.server()
    assert (there.pinned, there.weights_sha256) == ("verified", hashlib.sha256(weights.read_bytes()).hexdigest())
    assert here.hardware is None and there.hardware.cores == psutil.cpu_count()
    assert there.settings["slots"] == 2 and AWKWARD not in str(there)
    until(lambda: not device.processes())


def test_a_file_is_copied_once_whatever_its_name_and_a_broken_copy_is_replaced(device, weights, caplog):
    caplog.set_level("DEBUG", "slmgate")

    def copies(file):
        caplog.clear()
        with connected(device) as target:
            put_gguf(target, file)
        (copy,) = device.copies()
        assert copy.read_bytes() == file.read_bytes()
        return "Copying" in caplog.text

    assert copies(weights) and not copies(weights) and not copies(weights.rename("renamed.gguf"))
    (copy,) = device.copies()
    copy.write_bytes(bytes(copy.stat().st_size))
    assert copies(weights.with_name("renamed.gguf"))


def test_a_copy_that_arrives_changed_is_not_kept(device, weights):
    device.tool("cat", f'{shutil.which("cat")} "$@" | {shutil.which("tr")} G g')
    with connected(device) as target, pytest.raises(BackendError, match="arrived with another hash"):
        put_gguf(target, weights)
    assert not device.copies()


def test_a_full_disk_is_found_before_the_copy_or_leaves_nothing_behind(tmp_path_factory, monkeypatch, project):
    (project / "large.gguf").write_bytes(bytes(3_000_000))
    with targets.board(tmp_path_factory.mktemp("board"), monkeypatch, disk="2m") as board, connected(board) as target:
        with pytest.raises(BackendError, match=r"has 2\.1 MB free, and large\.gguf needs 4\.0 MB"):
            put_gguf(target, project / "large.gguf")
        board.tool("df", "echo 'none 9000000 0 9000000 0% /'")  # As if another program took the space after the check.
        with pytest.raises(BackendError, match=r"(?s)could not be copied.*No space left"):
            put_gguf(target, project / "large.gguf")
        assert target.ask('find "$1" -type f', target.folder) == ""


@pytest.mark.parametrize(
    ("header", "built_for"),
    [(b"\x7fELF" + bytes(14) + b"\xf3\0", "RISC-V"), (b"\xcf\xfa\xed\xfe" + bytes(16), "macOS")],
)
def test_a_program_for_another_machine_is_refused_before_any_copy(phone, project, header, built_for):
    (project / "server").write_bytes(header)
    phone.tool("theirs", "").write_bytes(header)
    with connected(phone) as target:
        for program in ("./server", "theirs"):
            with pytest.raises(UsageError, match=f"is built for {built_for}, and adb://emulator-5554 is Android 15"):
                program_there(target, program, Place())
        with pytest.raises(UsageError, match="has no program absent"):
            program_there(target, "absent", Place())
    assert not phone.copies()


def test_a_local_binary_is_copied_with_its_libraries(phone, weights, project):
    require("llama-server")
    (project / "build/lib").mkdir(parents=True)
    (project / "build/lib/libggml-extra.so.1").touch()
    (project / "build/lib/libggml-extra.so").symlink_to("libggml-extra.so.1")
    check = '[ -f "${LD_LIBRARY_PATH%%:*}/libggml-extra.so.1" ] && exec llama-server "$@"'
    script(project / "build/bin/server", check)
    with server_on(phone, weights, binary="build/bin/server") as server:
        assert server.identity().settings.items() >= {"context": 512, "slots": 1}.items()
    copied = {copy.name for copy in phone.copies() if not copy.is_symlink()}
    assert copied == {"server", "libggml-extra.so", "model.gguf"}


def test_a_runner_and_its_files_are_copied_and_other_hardware_shares_no_output(runner, phone):
    runner(phone)
    first, again = (slmgate.run("m").runs[0] for _ in range(2))
    assert (first.metrics["score"], first.generated, again.generated) == (0.5, 2, 0)
    assert manifest_of(first).hardware.product == "Pixel 8"
    phone.tool("getprop", "echo Other")
    other = slmgate.run("m").runs[0]
    assert other.generated == 2 and other.id != first.id


def test_a_dropped_link_keeps_the_outputs_and_the_next_run_resumes(served, board, monkeypatch):
    served(board, examples=12)
    generate = LlamaServer.generate

    def dropping(self, requests):
        for number, answer in enumerate(generate(self, requests), 1):
            yield answer
            for connection in board.connections() if number == 5 else ():
                connection.kill()

    with monkeypatch.context() as patched, pytest.raises(BackendError, match=r"connection to ssh://\S+ was lost"):
        patched.setattr(LlamaServer, "generate", dropping)
        slmgate.run("m")
    until(lambda: not board.processes())
    (run,) = slmgate.run("m").runs
    assert (run.reused, run.generated) == (5, 7)


def test_a_link_that_falls_silent_ends_the_program_and_its_children(board, monkeypatch):
    monkeypatch.setattr(link, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(link, "SILENCE_SECONDS", 1)

    def sleepers():
        return board.processes("sleep", "600")

    command = ["sh", "-c", "trap '' TERM; sleep 1.5; sleep 600 & sleep 600"]
    with connected(board) as target, closing(Remote(target, "sleeper", command)) as remote:
        until(lambda: len(sleepers()) == 2)
        connections = board.connections()
        for connection in connections:
            connection.suspend()
        until(lambda: not sleepers())
        for connection in connections:
            connection.resume()
        assert "was lost" in str(remote.crash_error())


def test_a_killed_slmgate_leaves_nothing_running(served, device):
    served(device, examples=500, max_tokens=400)
    with subprocess.Popen([sys.executable, "-m", "slmgate", "run", "m"], stderr=subprocess.PIPE, text=True) as ours:
        starts = (line for line in ours.stderr if line.startswith("Starting"))
        next(starts), next(starts)  # The first start only reads the server's identity.
        until(device.server)
        family = psutil.Process(ours.pid).children(recursive=True)
        ours.kill()

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    until(lambda: not device.processes() and not any(map(is_alive, family)))
    assert not list(device.tools.parents[1].glob("forward-*"))


def test_a_server_that_cannot_allocate_its_buffers_says_so(board, weights):
    board.on_login("ulimit -v 8000000")
    flags = f"{FLAGS} --flash-attn off --ctx-size 65536 --batch-size 65536 --ubatch-size 65536"
    with server_on(board, weights, flags=flags) as server, pytest.raises(OutOfMemoryError, match="ran out of memory"):
        server.identity()
    until(lambda: not board.processes())


def test_a_server_that_the_kernel_kills_says_so_and_starts_again(phone, weights):
    with server_on(phone, weights) as server:
        list(server.generate([ask("a", max_tokens=2)]))
        phone.server().kill()
        with pytest.raises(OutOfMemoryError, match=r"llama-server on \S+ was killed, as happens when memory runs out"):
            list(server.generate([ask("b", max_tokens=2)]))
        assert not next(server.generate([ask("b", max_tokens=2)]))[1].failed


def test_speeds_come_from_the_servers_clock_and_memory_from_its_process(served, board, monkeypatch):
    served(board, max_tokens=16)
    fetch, timers = Client.fetch, []

    async def noting(self, *arguments):
        reply = await fetch(self, *arguments)
        if hasattr(reply, "timings"):
            timers.append(reply.timings)
            noting.memory = board.server().memory_info().rss
        return reply

    monkeypatch.setattr(Client, "fetch", noting)
    resources = slmgate.measure("m")
    cold = timers[-2:]
    assert resources.first_token_cold.p50 == pytest.approx(sum(one.prompt_ms for one in cold) / 2000)
    assert resources.decode_tokens_per_second == pytest.approx(4 * 15 / sum(t.predicted_ms for t in timers[1:]) * 1000)
    assert resources.peak_memory_bytes == pytest.approx(noting.memory, rel=0.2)
    assert (resources.target, resources.local, resources.peak_swap_bytes) == (board.address, False, 0)


def test_a_hot_phone_rests_before_it_is_timed_and_reports_its_condition(runner, phone, monkeypatch):
    monkeypatch.setattr("slmgate.checks.device.resources._REST_SECONDS", 0.125)
    readings = phone.home / "readings"
    readings.write_text("2 71.5\n1 60.0\n0 52.0\n0 51.5\n0 51.0\n3 80.0\n")
    phone.tool(
        "dumpsys",
        f"""[ "$1" = battery ] && exec printf 'Current Battery Service state:\\n  level: 83\\n  temperature: 301\\n'
        read status degrees <{readings}; [ $status = 3 ] || sed -i 1d {readings}
        echo "Thermal Status: $status"
        echo 'Cached temperatures: Temperature{{mValue=99.0, mType=0, mName=CPU, mStatus=0}}'
        echo 'Current temperatures from HAL:'
        echo "Temperature{{mValue=$degrees, mType=0, mName=CPU, mStatus=0}}"
        echo 'Temperature{{mValue=100.0, mType=8, mName=soc, mStatus=0}}'""",
    )
    runner(phone)
    resources = slmgate.measure("m")
    assert resources.cooling_seconds == 3 * 0.125
    assert (resources.before.temperature_celsius, resources.after.temperature_celsius) == (51, 80)
    assert (resources.before.battery_percent, resources.throttling) == (83, ["Android's thermal status is severe"])
    assert (resources.hardware.cpu, resources.decode_tokens_per_second) == ("Google G3", 10)
    assert resources.peak_memory_bytes > 0


def test_a_board_with_only_busybox_reports_its_firmwares_throttling(runner, board):
    require("busybox")
    subprocess.run(["busybox", "--install", "-s", board.tools], check=True)
    board.on_login(f"PATH={board.tools}")
    board.tool("vcgencmd", "echo throttled=0xa0005")
    runner(board, cooling_seconds=0)
    resources = slmgate.measure("m")
    assert resources.throttling == ["the firmware reports under-voltage", "the firmware reports throttling"]
    assert resources.peak_memory_bytes > 0 and resources.hardware.cores == psutil.cpu_count()
    until(lambda: not board.processes())


def test_this_machines_hardware_is_recorded_and_is_no_part_of_any_key(weights, echoes, monkeypatch):
    work = {"data": echoes(2), "max_tokens": 2}
    (first,) = slmgate.run(weights, **work).runs
    assert manifest_of(first).hardware.cores == psutil.cpu_count()
    monkeypatch.setattr(this_machine(), "hardware", replace(this_machine().hardware, cpu="another"))
    (again,) = slmgate.run(weights, **work).runs
    assert (again.id, again.reused) == (first.id, 2)


def test_a_server_elsewhere_is_not_given_this_machines_figures(configure, echoes, monkeypatch):
    monkeypatch.setattr(Machine, "condition", lambda _: Condition(temperature_celsius=40))
    with Server(lambda _: "one two three", token_delay=0.01) as server:
        configure(models={"m": {"source": server.url, "unpinned": True}}, device=QUICK)
        resources = slmgate.measure("m", data=echoes(2), sustained_seconds=0.1)
    assert {point.temperature_celsius for point in resources.sustained.points} == {None}
    assert (resources.hardware, resources.before) == (None, None)


def test_an_unknown_host_key_is_refused_as_ssh_would(board):
    (board.folder / "known_hosts").write_text("")
    with (
        connected(board) as target,
        pytest.raises(BackendError, match=r"(?s)no question.*Host key verification failed"),
    ):
        target.ask("true")
    assert (board.folder / "known_hosts").read_text() == ""


def test_an_sshd_that_forwards_no_ports_says_so(tmp_path_factory, monkeypatch, weights):
    with targets.board(tmp_path_factory.mktemp("board"), monkeypatch, settings="AllowTcpForwarding no") as board:
        with server_on(board, weights) as server, pytest.raises(UsageError, match="AllowTcpForwarding"):
            server.identity()
        until(lambda: not board.processes())


def test_a_phone_that_is_not_attached_says_so(phone):
    with closing(Target("adb://other", Place())) as target, pytest.raises(BackendError, match="'other' not found"):
        target.ask("true")


@pytest.mark.parametrize(
    "address", ["board", "ssh://", "ssh://-V", "ssh://me:secret@board", "ssh://board/x", "adb://-d"]
)
def test_a_malformed_target_is_refused_and_not_repeated(address):
    with pytest.raises(ConfigError, match=r"a target is ssh://\[USER@\]HOST") as refusal:
        Target(address, Place())
    assert "secret" not in str(refusal.value)

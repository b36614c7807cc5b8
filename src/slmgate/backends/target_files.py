"""Files on a target: copies of ours, kept under their hash, and the program that is to run there."""

import math
import posixpath
import re
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from slmgate.backends.target import Target
from slmgate.errors import BackendError, UsageError
from slmgate.files.digests import file_sha256, gguf_parts, matching
from slmgate.progress import track
from slmgate.records import digest
from slmgate.settings import Place

_MEGABYTE = 1_000_000
_SPARE_BYTES = _MEGABYTE  # For the file system's own records.

# A copy gets its name only once its hash is right.
_RECEIVE = """
part=$1.part$$
trap 'rm -f "$part"' EXIT
trap 'exit 1' HUP PIPE TERM
cat >"$part" || exit
found=$(sha256sum <"$part")
[ "${found%% *}" = "$2" ] || { echo "It arrived with another hash." >&2; exit 1; }
chmod "$3" "$part" && mv -f "$part" "$1"
"""
_MAKE_ROOM = 'mkdir -p "${1%/*}" 2>&1 && rm -f "$1" "$1".part* && df -Pk "${1%/*}"'
# A login without a terminal has a short PATH. The other folders are where llama.cpp's own guides put it.
_FIND = """
PATH=$PATH:$HOME/.local/bin:$HOME/llama.cpp/build/bin:${TMPDIR:-/data/local/tmp}/llama.cpp/bin
found=$(command -v "$1") && [ -f "$found" ] && printf %s "$found"
"""
# Android finds no library beside a program by itself.
_WITH_LIBRARIES = 'export LD_LIBRARY_PATH="${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}${1%/*}:${1%/*}/../lib"; exec "$@"'
_LIBRARIES = ("libllama*.so*", "libggml*.so*", "libmtmd*.so*")

_HEADER_BYTES = 20
_ELF_MACHINES = {3: "x86", 40: "32-bit Arm", 62: "x86-64", 183: "64-bit Arm", 243: "RISC-V"}
_RUNS = {r"x86_64": {3, 62}, r"i\d86": {3}, r"aarch64|armv8.*": {40, 183}, r"armv[67].*": {40}, r"riscv.*": {243}}
_OTHER_SYSTEMS = {b"\xcf\xfa\xed\xfe": "macOS", b"\xca\xfe\xba\xbe": "macOS", b"MZ": "Windows"}

# One command starts a model several times, and hashes its file once.
_hashes: dict[tuple[str, str, str], str] = {}


def put_gguf(target: Target, weights: Path) -> str:
    """The path of a GGUF on the target. Its name is left behind, so that a renamed file is not copied again."""
    parts = gguf_parts(weights)
    if len(parts) == 1:
        return _put(target, {"model.gguf": weights})
    return _put(target, {f"model-{n:05}-of-{len(parts):05}.gguf": part for n, part in enumerate(parts, 1)})


def argument_there(target: Target, word: str, place: Place) -> str:
    """An argument for the target, with a copy in the place of each file of ours that it names."""

    def there(written: str) -> str:
        ours = _ours(target, written, place)
        return _put(target, {ours.name: ours}) if ours else _expanded(target, written)

    whole = there(word)
    return whole if whole != word else re.sub(r"[^,:=]+", lambda part: there(part[0]), word)


def program_there(target: Target, written: str, place: Place) -> str:
    """The path of a program that the target has, or of a copy of ours, with llama.cpp's libraries if it has any."""
    if ours := _ours(target, written, place):
        with ours.open("rb") as file:
            _check_built_for(target, written, file.read(_HEADER_BYTES))
        folder = ours.resolve().parent
        libraries = [*matching(folder.parent / "lib", _LIBRARIES), *matching(folder, _LIBRARIES)]
        return _put(target, {ours.name: ours} | {library.name: library for library in libraries}, mode="755")
    if found := target.ask(_FIND, _expanded(target, written)):
        header = target.ask(f'od -An -v -tx1 -N{_HEADER_BYTES} <"$1"', found)
        _check_built_for(target, found, bytes.fromhex(header))
        return found
    raise UsageError(f"{place}: {target} has no program {written}, and {place.folder} has none to copy.")


def with_libraries(program: str, arguments: Iterable[str]) -> list[str]:
    return ["sh", "-c", _WITH_LIBRARIES, "sh", program, *arguments]


def sha256_there(target: Target, path: str) -> str | None:
    """The hash of a file as the target reads it, or None if there is no such file."""
    if not (state := _state(target, path)):
        return None
    key = (target.address, path, state)
    if key not in _hashes:
        _hashes[key] = target.ask('sha256sum <"$1"', path).partition(" ")[0]
    return _hashes[key]


def _state(target: Target, path: str) -> str:
    return target.ask('[ -f "$1" ] && stat -Lc "%s %i %y %z" -- "$1"', path)


def _ours(target: Target, written: str, place: Place) -> Path | None:
    """A relative path is ours if we have it. Any other is the target's if the target has it."""
    with suppress(OSError, ValueError, RuntimeError):
        path = place.path(written)
        if path.is_file() and not (written.startswith(("/", "~")) and _state(target, _expanded(target, written))):
            return path
    return None


def _expanded(target: Target, written: str) -> str:
    return target.home + written[1:] if written.startswith("~/") else written


def _check_built_for(target: Target, name: str, header: bytes) -> None:
    system = target.hardware.system
    built_for = next((other for start, other in _OTHER_SYSTEMS.items() if header.startswith(start)), None)
    if header.startswith(b"\x7fELF"):
        machine = int.from_bytes(header[18:20], "little")
        runs = next((machines for kind, machines in _RUNS.items() if re.fullmatch(kind, system.split()[-1])), {machine})
        built_for = None if machine in runs else _ELF_MACHINES.get(machine, "another processor")
    if built_for:
        raise UsageError(f"{name} is built for {built_for}, and {target} is {system}. Use a build for the target.")


def _put(target: Target, files: Mapping[str, Path], mode: str = "644") -> str:
    """Copies the files that one folder lacks, and returns the path of the first."""
    hashes = {name: file_sha256(file) for name, file in files.items()}
    folder = posixpath.join(target.folder, digest(hashes) if len(files) > 1 else next(iter(hashes.values())))
    paths = {name: posixpath.join(folder, name) for name in files}
    originals = {sha256: name for name, sha256 in reversed(hashes.items())}  # A library has several names.
    lacking = [name for name in originals.values() if sha256_there(target, paths[name]) != hashes[name]]
    for done, name in enumerate(lacking):
        _make_room(target, files[name], paths[name], sum(files[other].stat().st_size for other in lacking[done:]))
        _send(target, files[name], paths[name], hashes[name], mode)
        _hashes[target.address, paths[name], _state(target, paths[name])] = hashes[name]
    for name in files.keys() - originals.values():
        target.ask('ln -sf -- "$1" "$2"', originals[hashes[name]], paths[name])
    return next(iter(paths.values()))


def _make_room(target: Target, file: Path, path: str, needed: int) -> None:
    """Removes a broken or unfinished copy, and checks that the new one fits."""
    answer = target.ask(_MAKE_ROOM, path)
    free = re.search(r" (\d+) +\d+% ", answer)
    if free is None:
        raise BackendError(f"{target} cannot keep a copy of {file.name} in {target.folder}: {answer.strip()}")
    if (free_bytes := int(free[1]) * 1024) < needed + _SPARE_BYTES:
        raise BackendError(
            f"{target} has {free_bytes / _MEGABYTE:,.1f} MB free, and {file.name} needs "
            f"{(needed + _SPARE_BYTES) / _MEGABYTE:,.1f} MB. Earlier copies are in {target.folder}, and can be deleted."
        )


def _send(target: Target, file: Path, path: str, sha256: str, mode: str) -> None:
    megabytes = math.ceil(file.stat().st_size / _MEGABYTE)
    with closing(target.connect(_RECEIVE, path, sha256, mode)) as receiver, file.open("rb") as source:
        assert receiver.process.stdin
        with suppress(BrokenPipeError):
            chunks = iter(partial(source.read, _MEGABYTE), b"")
            receiver.process.stdin.writelines(track(chunks, f"Copying {file.name} to {target}, in MB", megabytes))
        receiver.process.communicate()
        if receiver.process.returncode:
            raise BackendError(f"{file.name} could not be copied to {target}.{receiver.log_tail()}")

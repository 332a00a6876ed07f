"""The cache of compiled pieces. Loading a file runs it, so it must be the user's own, and whole.

Others may be able to write to the directory, or to one above it. So a file is opened once, and
both checked and loaded through that descriptor. It ends with a digest of its name and contents,
which the loader ignores.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from ._stderr import say

_DIGEST_BYTES = hashlib.sha256().digest_size
# Opening a pipe must not wait.
_PLAIN_FILE = os.O_NOFOLLOW | os.O_NONBLOCK


def get(key: str, make: Callable[[], bytes]) -> Path:
    """A path that leads, while this process lives, to what `make` gave for `key`, now or before."""
    target = _directory() / f"{key}-{os.geteuid()}.so"
    if (descriptor := _open_sound(target)) is None:
        with _one_at_a_time(target):
            if (descriptor := _open_sound(target)) is None:
                descriptor = _store(target, make())
    # Never closed, as the loader tells libraries apart by path. A debugger has its own "self".
    return Path("/proc/self/fd").resolve() / str(descriptor)


def _directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "ebbpool"


def _sealed(target: Path, contents: bytes) -> bytes:
    return contents + hashlib.sha256(os.fsencode(target.name) + contents).digest()


def _open_sound(target: Path) -> int | None:
    """A descriptor of the file, if it is the user's, nobody else can write it, and it is whole."""
    with (
        contextlib.suppress(OSError),
        open(target, "rb", opener=lambda path, flags: os.open(path, flags | _PLAIN_FILE)) as file,
    ):
        status = os.fstat(file.fileno())
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
        if is_private and stat.S_ISREG(status.st_mode):
            whole = file.read()
            if whole == _sealed(target, whole[:-_DIGEST_BYTES]):
                return os.dup(file.fileno())
    return None


@contextlib.contextmanager
def _one_at_a_time(target: Path) -> Iterator[None]:
    """It only saves work, so where there is no lock to be had, each process builds its own."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(target.with_suffix(".lock"), os.O_RDWR | os.O_CREAT | _PLAIN_FILE, 0o600)
            stack.callback(os.close, lock)
            if os.fstat(lock).st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _store(target: Path, contents: bytes) -> int:
    """A descriptor of `contents`: in the cache, or else in a file that has no name."""
    try:
        _replace(target, _sealed(target, contents))
        if (descriptor := _open_sound(target)) is not None:
            return descriptor
        problem = "a file there is not yours alone"
    except OSError as error:
        problem = str(error)
    say(
        f"cannot cache {target.name} in {target.parent}, so each run compiles it: {problem}. "
        "XDG_CACHE_HOME chooses another directory"
    )
    with tempfile.TemporaryFile() as file:
        file.write(contents)
        return os.dup(file.fileno())


def _replace(target: Path, contents: bytes) -> None:
    """The target appears whole or not at all, as others open it without the lock."""
    descriptor, name = tempfile.mkstemp(".partial", target.stem, target.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(contents)
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)

"""Where compiled hooks are kept: in the user's cache, or beside the package for all its users.

Loading a file runs it, so it must be whole, and nobody may have written it who could not also
change this process's code. Others may be able to write to the directory, or to one above it. So a
file is opened once, and both checked and loaded through that descriptor. It ends with a digest of
its name and contents, which the loader ignores.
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
_PACKAGE = Path(__file__).absolute().parent
# Not inside the package, where an uninstall would leave a directory that can still be imported.
_SHARED = _PACKAGE.with_suffix(".hooks")

# What `get` has given this process, by key.
loaded: dict[str, Path] = {}


def get(key: str, make: Callable[[], bytes], compiler: str = "") -> Path:
    """A path that leads, while this process lives, to what `make` gave for `key`, now or before.

    The user's cache has a file for each `compiler`. A shared one serves whichever is chosen, as the
    machine that runs it may have none.
    """
    if (descriptor := _open_shared(key)) is None:
        tag = hashlib.sha256(os.fsencode(compiler)).hexdigest()[:8]
        descriptor = _open_cached(_directory() / f"{key}-{tag}-{os.geteuid()}.so", make)
    # Never closed, as the loader tells libraries apart by path. A debugger has its own "self".
    loaded[key] = Path("/proc/self/fd").resolve() / str(descriptor)
    return loaded[key]


def share(key: str) -> Path:
    """Keeps what was loaded for `key` beside the package, or raises `OSError`."""
    target = _SHARED / f"{key}.so"
    if (descriptor := _open_shared(key)) is None:
        if os.geteuid() not in (0, Path(__file__).stat().st_uid):
            raise PermissionError(f"{_PACKAGE} belongs to another user")
        with contextlib.suppress(FileExistsError):
            _SHARED.mkdir()
            _SHARED.chmod(0o755)
        _replace(target, loaded[key].read_bytes()[:-_DIGEST_BYTES], 0o644)
        if (descriptor := _open_shared(key)) is None:
            raise PermissionError(f"others could change {target}")
    os.close(descriptor)
    return target


def _open_shared(key: str) -> int | None:
    return _open_sound(_SHARED / f"{key}.so", _is_guarded_as_the_package)


def _open_cached(target: Path, make: Callable[[], bytes]) -> int:
    if (descriptor := _open_sound(target, _is_private)) is None:
        with _one_at_a_time(target):
            if (descriptor := _open_sound(target, _is_private)) is None:
                descriptor = _store(target, make())
    return descriptor


def _is_private(file: os.stat_result) -> bool:
    return file.st_uid == os.geteuid() and not file.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _is_guarded_as_the_package(file: os.stat_result) -> bool:
    """Images often get a `chown -R` or a `chmod -R`, and containers map their owners to others."""
    code = Path(__file__).stat()
    allowed = code.st_mode if file.st_gid == code.st_gid else code.st_mode & ~stat.S_IWGRP
    is_more_open = file.st_mode & ~allowed & (stat.S_IWGRP | stat.S_IWOTH)
    return file.st_uid in (0, code.st_uid) and not is_more_open


def _directory() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "ebbpool"


def _sealed(target: Path, contents: bytes) -> bytes:
    return contents + hashlib.sha256(os.fsencode(target.name) + contents).digest()


def _open_sound(target: Path, is_trusted: Callable[[os.stat_result], bool]) -> int | None:
    """A descriptor of the file, if it is trusted and whole."""
    with (
        contextlib.suppress(OSError),
        open(target, "rb", opener=lambda path, flags: os.open(path, flags | _PLAIN_FILE)) as file,
    ):
        status = os.fstat(file.fileno())
        if is_trusted(status) and stat.S_ISREG(status.st_mode):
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
        _replace(target, contents, 0o600)
        if (descriptor := _open_sound(target, _is_private)) is not None:
            return descriptor
        problem = "a file there is not yours alone"
    except OSError as error:
        problem = str(error)
    say(
        f"cannot cache {target.name} in {target.parent}, so each run compiles it: {problem}. "
        "XDG_CACHE_HOME chooses another directory"
    )
    with tempfile.TemporaryFile() as file:
        file.write(_sealed(target, contents))
        return os.dup(file.fileno())


def _replace(target: Path, contents: bytes, mode: int) -> None:
    """The target appears whole or not at all, as others open it without the lock."""
    descriptor, name = tempfile.mkstemp(".partial", target.stem, target.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_sealed(target, contents))
            os.fchmod(descriptor, mode)
        Path(name).replace(target)
    finally:
        Path(name).unlink(missing_ok=True)

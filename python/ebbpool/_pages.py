"""The pages of `ebbpool run --report`, also of processes that were killed.

The run has a temporary directory. Each log has an entry there, `PID.*.csv`, until its process has
written its own pages. So the entries of a process that is gone are the logs that it left.
"""

import contextlib
import functools
import itertools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ._errors import Error
from ._outputs import is_stream, tagged
from ._pool import Pool
from ._run_variables import DIRECTORY, FIRST_PROCESS, REPORT
from ._stderr import say_at_exit

_POLL_SECONDS = 0.05
# For workers that get the signal just after the first process does.
_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class Pages:
    path: Path
    directory: Path
    first_process: int

    @classmethod
    def of_this_run(cls) -> Self | None:
        path, directory, first = map(os.environ.get, (REPORT, DIRECTORY, FIRST_PROCESS))
        return (
            cls(Path(path), Path(directory), int(first)) if path and directory and first else None
        )

    def entries(self, process: int | str = "*") -> set[Path]:
        return set(self.directory.glob(f"{process}.*.csv"))

    def write(self, pools: list[Pool], entries: set[Path]) -> bool:
        """Writes this process's own pages, removes its `entries`, and says if any page was due.

        They are those of its default `pools`. If it used none, they are from its other pools' logs.
        """
        if not pools:
            return self._write_from_logs(entries, is_dead=False)
        # This process may have outlived the first, and so the directory.
        draft = self.directory / f"{os.getpid()}.html" if self.directory.is_dir() else None
        first = min(entries, default=Path(f"{os.getpid()}.csv"))
        for pool in pools:
            try:
                page = pool.report(draft).html.encode()
                self._publish(page, first, None if pool is pools[0] else f"gpu{pool.device}")
            except (Error, OSError, ValueError) as error:
                say_at_exit(f"there is no report: {error}")
        for entry in entries:
            entry.unlink(missing_ok=True)
        return True

    def write_for_the_dead(self, also: Iterable[Path] = ()) -> None:
        left = {entry for entry in self.entries() if not _is_alive(_process_of(entry))}
        self._write_from_logs(left.union(also), is_dead=True)

    def _write_from_logs(self, entries: set[Path], *, is_dead: bool) -> bool:
        """Removes the `entries`, and says whether any of their logs had an allocation."""
        any_used = False
        for entry in sorted(entries):
            try:
                with entry.open("rb") as rows:
                    is_used = b",allocate" in rows.read(4096)
                if is_used:
                    any_used = True
                    self._write_from(entry, is_dead=is_dead)
            except OSError as error:
                say_at_exit(
                    f"process {_process_of(entry)} left a log, but there is no report: {error}"
                )
            entry.unlink(missing_ok=True)
        return any_used

    def _write_from(self, entry: Path, *, is_dead: bool) -> None:
        log, draft = entry.resolve(), entry.with_suffix(".html")
        variables = {key: value for key, value in os.environ.items() if key[:8] != "EBBPOOL_"}
        command = [sys.executable, "-Pm", "ebbpool", "report", str(log), "-o", str(draft)]
        done = subprocess.run(command, env=variables, input=b"", capture_output=True)
        if done.returncode:
            raise OSError(os.fsdecode(done.stderr).strip())
        if is_dead:
            say_at_exit(
                f"process {_process_of(entry)} left a log, and did not live to write its report"
            )
        self._publish(draft.read_bytes(), entry, None)

    def _publish(self, page: bytes, entry: Path, tag: str | None) -> None:
        """Writes it under a name that no other entry of this run has taken."""
        process = _process_of(entry)
        file = self.path if process == self.first_process else tagged(self.path, process)
        if not is_stream(self.path):
            file = tagged(file, tag) if tag else file
            others = map(functools.partial(tagged, file), itertools.count(2))
            file = next(name for name in itertools.chain([file], others) if self._take(name, entry))
        elif file != self.path:
            raise OSError(f"{self.path} is the first process's")
        with file.open("ab" if is_stream(file) else "wb") as output:
            output.write(page)
        say_at_exit(f"the report is {file}")

    def _take(self, page: Path, entry: Path) -> bool:
        """An entry gets its name again, so a page that a kill cut short is replaced."""
        claim = self.directory / f"{page.name}.taken"
        try:
            claim.symlink_to(entry.name)
        except FileExistsError:
            return claim.readlink().name == entry.name
        except FileNotFoundError:
            # This process has outlived the first.
            pass
        return True

    def watch(self) -> None:
        """Starts a process that outlives the first, writes what is missing, and cleans up.

        It is no child of the program's, and gets none of the signals for its group. Nothing
        outlives process 1, whose child it would be.
        """
        if self.first_process == 1:
            return
        if child := os.fork():
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child, 0)
            return
        try:
            os.setsid()
            if os.fork() == 0:
                self._outlive()
        finally:
            os._exit(0)

    def _outlive(self) -> None:
        # Standard error stays open, so whoever reads that to its end also waits for the pages.
        if not is_stream(self.path):
            for descriptor in (0, 1):
                os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            os.closerange(3, os.sysconf("SC_OPEN_MAX"))
        while _is_alive(self.first_process):
            time.sleep(_POLL_SECONDS)
        try:
            deadline = time.monotonic() + _GRACE_SECONDS
            while time.monotonic() < deadline and any(
                map(_is_alive, map(_process_of, self.entries()))
            ):
                time.sleep(_POLL_SECONDS)
            self.write_for_the_dead()
        finally:
            shutil.rmtree(self.directory, ignore_errors=True)


def _process_of(entry: Path) -> int:
    return int(entry.name.partition(".")[0])


def _is_alive(process: int) -> bool:
    """One that has ended is listed until its parent has waited for it."""
    try:
        status = Path(f"/proc/{process}/stat").read_bytes()
    except OSError:
        return False
    return status.rpartition(b")")[2].split()[0] not in (b"Z", b"X")

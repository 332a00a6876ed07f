"""Processes that each run one program on one allocator. They import side by side, and then wait."""

import json
import os
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from .catalog import EXPANDABLE, OURS, Program

# A worker's reply. If something went wrong, `failure` says what, and `detail` says more.
Outcome = dict[str, Any]

_SETTINGS = ("EBBPOOL_", "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUPY_GPU_MEMORY_LIMIT")


class Worker(Protocol):
    def run(self, **request: object) -> Outcome: ...
    def close(self) -> None: ...


class Process:
    """A worker whose calls raise `TimeoutError` after `deadline`, on the monotonic clock."""

    def __init__(
        self, program: Program, allocator: str, variables: Mapping[str, str], deadline: float
    ) -> None:
        plain = {name: text for name, text in os.environ.items() if not name.startswith(_SETTINGS)}
        path = [str(Path(__file__).parents[1]), *filter(None, [os.getenv("PYTHONPATH")])]
        # NVML numbers the devices in this order.
        plain |= {"PYTHONPATH": os.pathsep.join(path), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        if allocator == EXPANDABLE:
            plain["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        runner = ["-m", "ebbpool", "run"] if allocator == OURS else []
        serve = ["-m", "framebench.serve", allocator, str(program.file), program.name]
        self._deadline, self._is_ready = deadline, False
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, *runner, *serve, *program.imports],
            env={**plain, **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            bufsize=0,
        )

    def run(self, **request: object) -> Outcome:
        assert self._process.stdin
        if not self._is_ready:
            self._reply()
            self._is_ready = True
        with suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        return self._reply()

    def close(self) -> None:
        """End it. Its memory is the device's again on return. Doing so again is harmless."""
        self._process.kill()
        with self._process:
            self._output.close()

    def _reply(self) -> Outcome:
        assert self._process.stdout
        left = self._deadline - time.monotonic()
        if left <= 0 or not select.select([self._process.stdout], [], [], left)[0]:
            raise TimeoutError
        if line := self._process.stdout.readline():
            return dict(json.loads(line))
        status = self._process.wait()
        self._output.seek(0)
        detail = self._output.read()[-2000:].decode(errors="replace")
        return {"failure": f"exit status {status}", "detail": detail}

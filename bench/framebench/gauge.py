"""The device's memory, as the driver reports it. It counts every process, and their contexts."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

_T = TypeVar("_T")
_POLL_SECONDS = 0.002


class Gauge(Protocol):
    def used_bytes(self) -> int: ...


class Nvml:
    """The first device that CUDA programs can see."""

    def __init__(self) -> None:
        import pynvml

        pynvml.nvmlInit()
        first = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        if first.isdigit():
            handle = pynvml.nvmlDeviceGetHandleByIndex(int(first))
        else:
            handle = pynvml.nvmlDeviceGetHandleByUUID(first)
        self.name = str(pynvml.nvmlDeviceGetName(handle))
        self._memory = partial(pynvml.nvmlDeviceGetMemoryInfo, handle)

    def used_bytes(self) -> int:
        return int(self._memory().used)


def peak_during(gauge: Gauge, work: Callable[[], _T]) -> tuple[_T, int]:
    """Return the result of `work`, and the most by which used memory rose meanwhile."""
    readings, done = [gauge.used_bytes()], threading.Event()

    def poll() -> None:
        while not done.wait(_POLL_SECONDS):
            readings.append(gauge.used_bytes())

    poller = threading.Thread(target=poll)
    poller.start()
    try:
        result = work()
    finally:
        done.set()
        poller.join()
    return result, max(*readings, gauge.used_bytes()) - readings[0]

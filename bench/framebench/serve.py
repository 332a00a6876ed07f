"""A worker: imports a program's libraries, and then runs the program once for each line of input.

Usage: python -m framebench.serve ALLOCATOR FILE NAME MODULE...
Requests and replies are lines of JSON. Between requests it makes no call to any library.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

from .catalog import OURS, OUT_OF_MEMORY
from .digests import Digests


class Server:
    def __init__(self, allocator: str, file: str, name: str, *imports: str) -> None:
        for module in imports:
            importlib.import_module(module)
        self._arguments, self._library = [file, name, "-"], imports[0]
        self._torch = sys.modules["torch"]
        self._ebbpool = sys.modules["ebbpool"] if allocator == OURS else None

    def run(
        self, cap: int | None = None, digest: bool = False, live: bool = False, keep: bool = False
    ) -> dict[str, Any]:
        """Unless told to `keep` its memory, the allocator starts the next run with none cached."""
        if cap is not None:
            self._set_cap(cap)
        readers: dict[str, Callable[[], object]] = {}
        if digest:
            readers["digests"] = Digests(self._library).read
        if live:
            readers["live_bytes"] = self._watch_live()
        sys.argv = [*self._arguments]
        start = time.perf_counter()
        runpy.run_path(sys.argv[0], run_name="__main__")
        self._torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if self._ebbpool and not self._ebbpool.stats().allocations:
            raise RuntimeError("the program took no memory from ebbpool")
        reply = {"seconds": seconds} | {name: read() for name, read in readers.items()}
        if not keep:
            self._release()
        return reply

    def _set_cap(self, cap: int) -> None:
        if self._ebbpool:
            os.environ["EBBPOOL_LIMIT"] = str(cap)
            if self._ebbpool.default_pool().limit_bytes != cap:
                raise RuntimeError("the pool was made before its limit could be set")
        elif self._library == "torch":
            cuda = self._torch.cuda
            cuda.set_per_process_memory_fraction(min(1.0, cap / cuda.mem_get_info()[1]))
        else:
            sys.modules["cupy"].get_default_memory_pool().set_limit(size=cap)

    def _watch_live(self) -> Callable[[], int]:
        """Return a reader of the most that has been live on the library's own allocator."""
        if self._library == "torch":
            return lambda: int(self._torch.cuda.max_memory_allocated())
        cupy, peak = sys.modules["cupy"], 0
        pool = cupy.get_default_memory_pool()

        def allocate(size: int) -> object:
            nonlocal peak
            memory = pool.malloc(size)
            peak = max(peak, pool.used_bytes())
            return memory

        cupy.cuda.set_allocator(allocate)
        return lambda: peak

    def _release(self) -> None:
        gc.collect()
        if self._ebbpool:
            self._ebbpool.trim()
        elif self._library == "torch":
            self._torch.cuda.empty_cache()
        else:
            sys.modules["cupy"].get_default_memory_pool().free_all_blocks()


def _failure(error: Exception) -> dict[str, Any]:
    # Each library has a class of this name, and Thrust's allocator raises a plain MemoryError.
    is_lack = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    detail = "".join(traceback.format_exception(error))[-2000:]
    return {"failure": OUT_OF_MEMORY if is_lack else "error", "detail": detail}


def main() -> None:
    # What the program prints goes to standard error.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = Server(*sys.argv[1:])
    print("{}", file=replies, flush=True)
    for line in sys.stdin:
        try:
            reply = server.run(**json.loads(line))
        except Exception as error:
            reply = _failure(error)
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()

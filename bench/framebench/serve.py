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
from typing import Any

from .catalog import OURS, OUT_OF_MEMORY
from .digests import Digests


class Server:
    def __init__(self, allocator: str, file: str, name: str, *imports: str) -> None:
        for module in imports:
            importlib.import_module(module)
        self._arguments, self._library = [file, name], imports[0]
        self._torch = sys.modules["torch"]
        self._ebbpool = sys.modules["ebbpool"] if allocator == OURS else None

    def run(self, digest: bool = False, batch: int | None = None) -> dict[str, Any]:
        digests = Digests(self._library) if digest else None
        sys.argv = [*self._arguments, *([str(batch)] if batch else [])]
        start = time.perf_counter()
        runpy.run_path(sys.argv[0], run_name="__main__")
        self._torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if self._ebbpool and not self._ebbpool.stats().allocations:
            raise RuntimeError("the program took no memory from ebbpool")
        return {"seconds": seconds} | ({"digests": digests.read()} if digests else {})

    def release(self) -> None:
        """The allocator starts the next run with no memory cached."""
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
        # After a fault on the device, that fails too.
        if reply.get("failure", OUT_OF_MEMORY) == OUT_OF_MEMORY:
            server.release()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    main()

"""Starts ebbpool in each Python under `ebbpool run`, after the `sitecustomize` that this one hides.

Any Python may run this, also an old one that has no ebbpool, so it keeps to the oldest syntax.
"""

import os
import sys


def _run_the_hidden_one():  # type: () -> None
    here = __file__.rpartition(os.sep)[0]
    sys.path[:] = [entry for entry in sys.path if entry != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        _start()


def _start():  # type: () -> None
    try:
        from ebbpool import _session
    except (ImportError, SyntaxError) as error:
        if os.environ.get("EBBPOOL_RUN_PID") == str(os.getpid()):
            sys.stderr.write("warning: the program is not on ebbpool: " + str(error) + "\n")
    else:
        _session.start()


if __name__ == "sitecustomize":
    _run_the_hidden_one()

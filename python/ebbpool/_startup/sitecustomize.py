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
    problem = _problem()
    if not problem:
        from ebbpool import _session

        _session.start()
    elif os.environ.get("EBBPOOL_RUN_PID") == str(os.getpid()):
        _say("error: the program would not be on the pool", problem)
        # Python would go on after an exception here.
        os._exit(3)
    elif sys.version_info[0] > 2:  # noqa: UP036
        sys.meta_path.insert(0, _Watcher(problem))


def _problem():  # type: () -> str
    """Why this Python cannot take part in the run, if it cannot."""
    try:
        import ebbpool
    except Exception as error:
        return "cannot import ebbpool (" + str(error) + ")"
    found = hasattr(getattr(ebbpool, "_native", None), "start_run") and ebbpool.__version__
    if found and found == os.environ.get("EBBPOOL_RUN_VERSION", found):
        return ""
    return "has another version of ebbpool (" + str(getattr(ebbpool, "__file__", None)) + ")"


def _say(consequence, problem):  # type: (str, str) -> None
    words = ["ebbpool: process ", str(os.getpid()), ": ", consequence, ", as ", sys.executable, " "]
    wanted = os.environ.get("EBBPOOL_RUN_VERSION", "")
    if sys.stderr:
        sys.stderr.write("".join(words) + problem + ". Install ebbpool " + wanted + " there\n")
        sys.stderr.flush()


class _Watcher:
    """Finds no module, but says so when a child that is off the pool has a library to hook."""

    def __init__(self, problem):  # type: (str) -> None
        self._problem = problem
        self._modules = set(os.environ.get("EBBPOOL_RUN_MODULES", "").split(","))

    def find_spec(self, name, path=None, target=None):  # type: (str, object, object) -> None
        if name in self._modules:
            self._modules.discard(name)
            finders = [getattr(finder, "find_spec", None) for finder in sys.meta_path]
            if any(getattr(find(name, path), "origin", None) for find in finders if find):
                _say(name + " keeps its own allocator, with no limit or log", self._problem)


if __name__ == "sitecustomize":
    _run_the_hidden_one()

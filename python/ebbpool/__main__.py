"""The `ebbpool` command."""

import signal
import sys

from . import _check, _native, _run


def main() -> int:
    """Runs the command on this process's arguments, and returns its exit status."""
    if sys.argv[1:2] == ["run"]:
        return _run.main(sys.argv[2:])
    # Python's handler only sets a flag, which nothing would look at until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.argv[1:2] == ["check"]:
        return _check.main(sys.argv[2:])
    return _native.run_command(sys.argv[1:])


if __name__ == "__main__":
    sys.exit(main())

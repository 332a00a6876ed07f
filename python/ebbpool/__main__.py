"""The `ebbpool` command."""

import signal
import sys
import sysconfig
from pathlib import Path

from . import _check, _native
from ._libraries import LIBRARIES


def main() -> int:
    """Runs the command on this process's arguments, and returns its exit status."""
    if sys.argv[1:2] == ["run"]:
        # Python ignores these, and the program would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
    # Python's handler only sets a flag, which nothing would look at until the command had ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.argv[1:2] == ["check"]:
        return _check.main(sys.argv[2:])
    return _native.run_command(
        sys.argv[1:],
        interpreter=sys.executable,
        commands=sysconfig.get_path("scripts"),
        startup=str(Path(__file__).absolute().with_name("_startup")),
        libraries=[(library.name, library.module) for library in LIBRARIES],
    )


if __name__ == "__main__":
    sys.exit(main())

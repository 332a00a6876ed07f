"""`python -m peerbench.flags PROGRAM [WHEELS]` prints its libraries' compiler flags, one a line."""

import sys
from pathlib import Path

from .build import flags_for
from .cli import WORK
from .commands import SetupError
from .libraries import find_libraries

if __name__ == "__main__":
    program, *wheels = sys.argv[1:]
    try:
        libraries = find_libraries([program], Path(wheels[0]) if wheels else None, WORK)
    except SetupError as error:
        sys.exit(str(error))
    print(*flags_for(libraries[program]), sep="\n")

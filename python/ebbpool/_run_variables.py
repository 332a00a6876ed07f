"""The environment variables through which `ebbpool run` instructs each process of the program."""

# `_startup` spells out these three, as it runs also where this package is missing.
FIRST_PROCESS = "EBBPOOL_RUN_PID"
VERSION = "EBBPOOL_RUN_VERSION"
MODULES = "EBBPOOL_RUN_MODULES"

STATS = "EBBPOOL_RUN_STATS"
REPORT = "EBBPOOL_RUN_REPORT"
DIRECTORY = "EBBPOOL_RUN_DIRECTORY"
LIMIT = "EBBPOOL_LIMIT"
LOG = "EBBPOOL_LOG"
SITES = "EBBPOOL_SITES"

"""The environment variables of `ebbpool run` that this package reads."""

FIRST_PROCESS = "EBBPOOL_RUN_PID"
REPORT = "EBBPOOL_RUN_REPORT"
LIMIT = "EBBPOOL_LIMIT"
LOG = "EBBPOOL_LOG"
SITES = "EBBPOOL_SITES"

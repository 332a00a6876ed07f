"""The environment variables through which `ebbpool run` instructs each process of the program."""

FIRST_PROCESS = "EBBPOOL_RUN_PID"
STATS = "EBBPOOL_RUN_STATS"
REPORT = "EBBPOOL_RUN_REPORT"
DIRECTORY = "EBBPOOL_RUN_DIRECTORY"
LIMIT = "EBBPOOL_LIMIT"
LOG = "EBBPOOL_LOG"

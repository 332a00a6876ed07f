"""What is compared: the peers, the rows and the sections."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EBBPOOL = "ebbpool"
IMMEDIATE = "ebbpool immediate"
# Limits are in thousandths of peak live bytes.
LIMIT = 1030
LIMIT_TEXT = f"{LIMIT / 1000:g}x"
LADDER = (1000, 1002, 1005, 1010, 1020, 1035, 1050, 1075, 1100, 1150, 1200, 1300, 1400)
VARIED_PASSES = 5
# The most that is set of each block, on a trace with one stream. On the others, where fences decide
# what can be reused, it is the whole block.
VARIED_SET_MIB = 32
SEVERAL_STREAMS = ("cupy-streams", "graph-train", "actor-learner", "cupy-imaging")
COPY_MIB = 4096
# A kind of stream and a number of threads. The controls have a pool for each thread.
THREAD_CASES = ("raw:1", "raw:8", "attached:1", "attached:16", "shared:16")
THREAD_CONTROLS = ("private:1", "private:16")
RELEASE_STEPS = ("trim", "compact", "relocate")
TRACE_SECTIONS = ("traces", "held-out")
SPEED_SECTIONS = (*TRACE_SECTIONS, "grid")
# In these ebbpool runs only from C, in the same harness as the peers.
HARNESS_SECTIONS = ("smallest-limit", "limit-time", "varied")
SECTIONS = (
    *SPEED_SECTIONS,
    "limit",
    *HARNESS_SECTIONS,
    "threads",
    "latency",
    "copy",
    "scaling",
    "release",
    "switches",
    "thrashing",
    "burst",
)


@dataclass(frozen=True)
class Peer:
    """An allocator, run by the program built from `cpp/<program>.cpp`."""

    name: str
    title: str
    program: str
    environment: Mapping[str, str] = field(default_factory=dict)
    left_out_of: Collection[str] = ()


PEERS = (
    Peer("rmm-pool", "RMM pool", "rmm"),
    # RMM cannot give memory back at all, so there its pool stands for the other two.
    Peer("rmm-binning", "RMM binning", "rmm", left_out_of=("release",)),
    # It cannot grow, so what it holds does not depend on the sizes.
    Peer("rmm-arena", "RMM arena", "rmm", left_out_of=("release", "varied")),
    Peer("cuda-async", "cudaMallocAsync", "cuda_async"),
    Peer("torch", "PyTorch", "torch", {"PYTORCH_ALLOC_CONF": "expandable_segments:False"}),
    Peer(
        "torch-expandable",
        "PyTorch expandable",
        "torch",
        {"PYTORCH_ALLOC_CONF": "expandable_segments:True"},
    ),
)
# It runs in the peers' harness, and is never counted as one of them.
C_LIBRARY = Peer(
    "ebbpool-c",
    "ebbpool from C",
    "ebbpool_c",
    {"EBBPOOL_BACKEND": "cuda"},
    left_out_of=("release",),
)


@dataclass(frozen=True)
class Row:
    """A recorded trace, or a workload that ebbpool generates from its name."""

    section: str
    name: str
    log: Path | None = None

    @property
    def source(self) -> str:
        """Return what names it to the Rust examples."""
        return str(self.log or self.name)


TRACES = tuple(
    Row("traces", name, ROOT / "traces" / f"{name}.csv.xz")
    for name in (
        "gpt2-train",
        "resnet-train",
        "llama-generate",
        "llama-lora",
        "cupy-analytics",
        "cupy-streams",
    )
)
HELD_OUT = tuple(
    Row("held-out", name, ROOT / "traces" / f"{name}.csv.xz")
    for name in (
        "cupy-solver",
        "detector-train",
        "experts-train",
        "graph-train",
        "actor-learner",
        "cupy-imaging",
        "diffusion-sample",
        "recommender-train",
    )
)
EVERY_TRACE = (*TRACES, *HELD_OUT)
# The others take up to half a minute a pass with immediate release.
THRASHED = tuple(row for row in TRACES if row.name in ("llama-generate", "cupy-analytics"))
GRID = tuple(
    Row("grid", f"random:{count}:{max_mib}")
    for count in (1000, 10000, 100000)
    for max_mib in (1, 4, 64, 256, 1024, 4096)
)
THREAD_WORKLOAD = Row("threads", "random:1000:1")
# The last frees everything.
RELEASE = tuple(
    Row("release", name)
    for name in ("survivors:1", "survivors:16", "survivors:256", "random:5000:64")
)

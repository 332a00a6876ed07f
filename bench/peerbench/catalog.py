"""What is compared: the peers, the rows and the sections."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
EBBPOOL = "ebbpool"
IMMEDIATE = "ebbpool immediate"
LIMIT = "1.03x"
RELEASE_STEPS = ("trim", "compact", "relocate")
SECTIONS = ("traces", "grid", "limit", "scaling", "release", "switches", "thrashing", "burst")


@dataclass(frozen=True)
class Peer:
    """An allocator, run by the program built from `cpp/<program>.cpp`."""

    name: str
    title: str
    program: str
    environment: Mapping[str, str] = field(default_factory=dict)
    # RMM cannot give memory back at all, so there its pool stands for the other two.
    in_release_section: bool = True


PEERS = (
    Peer("rmm-pool", "RMM pool", "rmm"),
    Peer("rmm-binning", "RMM binning", "rmm", in_release_section=False),
    Peer("rmm-arena", "RMM arena", "rmm", in_release_section=False),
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
    in_release_section=False,
)


@dataclass(frozen=True)
class Row:
    """A recorded trace, or a workload that ebbpool generates from its name."""

    section: str
    name: str
    log: Path | None = None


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
# The others take up to half a minute a pass with immediate release.
THRASHED = tuple(row for row in TRACES if row.name in ("llama-generate", "cupy-analytics"))
GRID = tuple(
    Row("grid", f"random:{count}:{max_mib}")
    for count in (1000, 10000, 100000)
    for max_mib in (1, 4, 64, 256, 1024, 4096)
)
# The last frees everything.
RELEASE = tuple(
    Row("release", name)
    for name in ("survivors:1", "survivors:16", "survivors:256", "random:5000:64")
)

"""What a pool reports. Later releases may add fields."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """A pool's statistics at one moment."""

    __module__ = "ebbpool"

    live_bytes: int
    """The sizes asked for, of what has not been freed."""
    peak_live_bytes: int
    """Exact on one stream, and an upper bound on several."""
    held_bytes: int
    """The memory taken from the device."""
    peak_held_bytes: int
    """The most that has been held."""
    released_bytes: int
    """All that has been given back, on request or not."""
    external_bytes: int = 0
    """What PyTorch has from other allocators. It counts against the limit, and is not held."""
    suspended_bytes: int = 0
    """The host memory that has the contents of what is suspended. It is not held."""
    discarded_bytes: int = 0
    """The pages that a suspend has discarded, which have no memory until a resume."""
    spilled_bytes: int = 0
    """The host memory that requests have, as the device had none. It is not held."""
    peak_spilled_bytes: int = 0
    """The most that has been spilled."""
    spare_host_bytes: int = 0
    """The host memory that is ready for the next suspend."""
    allocations: int
    """Allocations, other than empty ones."""
    frees: int
    """Frees, other than empty ones."""
    failed_allocations: int
    """Allocations that ended in `OutOfMemoryError`."""
    pages_moved: int
    """Pages mapped at a fresh address so that scattered memory could serve one request."""
    driver_calls: int
    """Calls to the driver on the program's threads."""
    collections: int
    """How often the pool has called on the garbage collector."""
    early_collections: int
    """Those of `collections` that were early: no request was about to fail."""
    collection_ns: int
    """The time that `collections` took."""
    early_collection_ns: int
    """The time that `early_collections` took."""


@dataclass(frozen=True, kw_only=True)
class Trimmed:
    """What a trim did, and what it had to leave."""

    __module__ = "ebbpool"

    released_bytes: int
    """What went back."""
    held_bytes: int
    """What is still held."""
    pinned_bytes: int
    """Held bytes that are free, but share physical memory with live ones."""
    pending_bytes: int
    """Held bytes that are wholly free, but that queued work may still use."""


@dataclass(frozen=True, kw_only=True)
class Compacted:
    """What a compaction did."""

    __module__ = "ebbpool"

    released_bytes: int
    """What went back."""
    held_bytes: int
    """What is still held."""
    copied_bytes: int
    """The bytes of the pages that were copied."""
    skipped_bytes: int
    """Free pages that are still held, as the live ones beside them could not be copied."""


@dataclass(frozen=True, kw_only=True)
class Suspended:
    """What a suspend did, and what it had to leave."""

    __module__ = "ebbpool"

    copied_bytes: int
    """The bytes of the pages that were copied to the host."""
    discarded_bytes: int
    """The allocations that will come back as zeros."""
    held_bytes: int
    """What is still held on the device."""
    shared_bytes: int
    """Live bytes that stay, as they are shared with another process, or registered."""
    skipped_bytes: int
    """Live bytes that stay, as they could not be parted from memory that was not named."""
    external_bytes: int
    """What libraries have from other allocators, such as NCCL's. It stays too."""


@dataclass(frozen=True, kw_only=True)
class Resumed:
    """What a resume did."""

    __module__ = "ebbpool"

    restored_bytes: int
    """The bytes of the pages that came to the device."""
    zeroed_bytes: int
    """The discarded allocations that were filled with zeros."""
    held_bytes: int
    """What is held now."""
    spilled_bytes: int
    """What is still spilled."""

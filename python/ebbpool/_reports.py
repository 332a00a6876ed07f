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

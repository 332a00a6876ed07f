// Figures in PyTorch's terms: *allocated* is what its tensors take, and *reserved* is all that the pool holds.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <atomic>
#include <cstdint>

#include "compat.hpp"
#include "ledger.hpp"
#include "pool.hpp"

namespace ebbpool_torch {

// The statistics of one device.
class Reports {
 public:
  Reports(Pool &pool, Ledger &ledger) : pool_(pool), ledger_(ledger) {}

  c10::CachingDeviceAllocator::DeviceStats stats() {
    using c10::CachingAllocator::StatType;
    const Totals totals = ledger_.totals(pool_.device());
    const ebbpool_stats now = pool_.stats();
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation = stats.active = totals.blocks;
    stats.allocated_bytes = stats.active_bytes = stats.requested_bytes = totals.bytes;
    for (StatType type : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
      auto &reserved = stats.reserved_bytes[static_cast<size_t>(type)];
      reserved.current = now.held_bytes;
      reserved.peak = now.peak_held_bytes;
      reserved.allocated = now.held_bytes + now.released_bytes - taken_before_;
      reserved.freed = now.released_bytes - released_before_;
    }
    stats.num_ooms = failures_;
    stats.max_split_size = -1;
    return stats;
  }

  void reset_peaks() {
    ledger_.reset(pool_.device(), &c10::CachingAllocator::Stat::reset_peak);
    if (pool_.is_open()) check(ebbpool_reset_peaks(pool_.get()), "reset the peaks");
  }

  void reset_sums() {
    ledger_.reset(pool_.device(), &c10::CachingAllocator::Stat::reset_accumulated);
    const ebbpool_stats now = pool_.stats();
    taken_before_ = now.held_bytes + now.released_bytes;
    released_before_ = now.released_bytes;
    failures_ = 0;
  }

  // Tells the profiler of an allocation, or with a negative size of a free.
  void changed(void *pointer, int64_t size) {
    if (!c10::memoryProfilingEnabled()) return;
    c10::reportMemoryUsageToProfiler(pointer, size, allocated(), pool_.stats().held_bytes, device());
  }

  void failed(size_t size) {
    ++failures_;
    c10::reportOutOfMemoryToProfiler(size, allocated(), pool_.stats().held_bytes, device());
  }

 private:
  size_t allocated() { return ledger_.totals(pool_.device()).bytes.front().current; }

  c10::Device device() const { return {c10::kCUDA, pool_.device()}; }

  Pool &pool_;
  Ledger &ledger_;
  std::atomic<uint64_t> taken_before_{0}, released_before_{0}, failures_{0};
};

// The pool has no segments, so a snapshot shows each live block as one.
inline caching::SegmentInfo as_segment(const Block &block, c10::MempoolId_t owner) {
  caching::SegmentInfo segment;
  segment.device = block.device();
  segment.address = reinterpret_cast<uintptr_t>(block.pointer);
  segment.total_size = segment.requested_size = segment.allocated_size = segment.active_size = block.size;
  segment.stream = block.stream.stream();
  segment.is_large = block.is_large();
  segment.owner_private_pool_id = owner;
  auto &only = segment.blocks.emplace_back();
  only.size = only.requested_size = block.size;
  only.allocated = only.active = true;
  return segment;
}

}  // namespace ebbpool_torch

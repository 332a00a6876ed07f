// Statistics in PyTorch's terms: *allocated* is what its tensors take, and *reserved* is what the pool holds, less what
// is live or cached for other libraries.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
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
    const ebbpool_client_stats own = pool_.own_stats();
    const uint64_t released = pool_.stats().released_bytes;
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation = stats.active = totals.blocks;
    stats.allocated_bytes = stats.active_bytes = totals.bytes;
    stats.requested_bytes = totals.requested;
    for (StatType type : {StatType::AGGREGATE, StatType::LARGE_POOL}) {
      auto &reserved = stats.reserved_bytes[static_cast<size_t>(type)];
      reserved.current = own.held_bytes;
      reserved.peak = own.peak_held_bytes;
      // Others may have taken over memory that was reserved, which counts as freed too.
      const int64_t growth = own.held_bytes - held_before_;
      reserved.freed = std::max<int64_t>(released - released_before_, -growth);
      reserved.allocated = reserved.freed + growth;
    }
    stats.num_ooms = failures_;
    stats.max_split_size = -1;
    return stats;
  }

  void reset_peaks() {
    ledger_.reset(pool_.device(), &c10::CachingAllocator::Stat::reset_peak);
    if (!pool_.is_open()) return;
    check(ebbpool_reset_peaks(pool_.get()), "reset the pool's peaks");
    check(ebbpool_client_reset_peak(pool_.get(), pool_.client()), "reset PyTorch's peak");
  }

  void reset_sums() {
    ledger_.reset(pool_.device(), &c10::CachingAllocator::Stat::reset_accumulated);
    held_before_ = pool_.own_stats().held_bytes;
    released_before_ = pool_.stats().released_bytes;
    failures_ = 0;
  }

  // Tells the profiler of an allocation, or with a negative size of a free.
  void changed(void *pointer, int64_t size) {
    if (!c10::memoryProfilingEnabled()) return;
    c10::reportMemoryUsageToProfiler(pointer, size, allocated(), pool_.own_stats().held_bytes, device());
  }

  void failed(size_t size) {
    ++failures_;
    c10::reportOutOfMemoryToProfiler(size, allocated(), pool_.own_stats().held_bytes, device());
  }

 private:
  size_t allocated() { return ledger_.totals(pool_.device()).bytes.front().current; }

  c10::Device device() const { return {c10::kCUDA, pool_.device()}; }

  Pool &pool_;
  Ledger &ledger_;
  std::atomic<uint64_t> held_before_{0}, released_before_{0}, failures_{0};
};

// The pool has no segments, so a snapshot shows each live block as one.
inline caching::SegmentInfo as_segment(const Block &block, c10::MempoolId_t owner) {
  caching::SegmentInfo segment;
  segment.device = block.device();
  segment.address = reinterpret_cast<uintptr_t>(block.pointer());
  segment.total_size = segment.allocated_size = segment.active_size = block.size();
  segment.requested_size = block.requested;
  segment.stream = block.stream.stream();
  segment.is_large = block.is_large();
  segment.owner_private_pool_id = owner;
  auto &only = segment.blocks.emplace_back();
  only.size = block.size();
  only.requested_size = block.requested;
  only.allocated = only.active = true;
  return segment;
}

}  // namespace ebbpool_torch

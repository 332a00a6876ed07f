// Statistics in PyTorch's terms: *allocated* is what its tensors take, and *reserved* is what the pool holds, less what
// is live or cached for other libraries. Those are exact. The figures of segments are sampled when they are read.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>

#include "compat.hpp"
#include "ledger.hpp"
#include "pool.hpp"
#include "segments.hpp"

namespace ebbpool_torch {

// The statistics of one device.
class Reports {
  using Stat = c10::CachingAllocator::Stat;
  using StatArray = c10::CachingAllocator::StatArray;
  using Clock = std::chrono::steady_clock;

 public:
  Reports(Pool &pool, Ledger &ledger, Segments &segments) : pool_(pool), ledger_(ledger), segments_(segments) {}

  [[gnu::cold]] c10::CachingDeviceAllocator::DeviceStats stats() {
    const std::lock_guard lock(mutex_);
    const Totals totals = ledger_.totals(pool_.device());
    const ebbpool_client_stats own = pool_.own_stats();
    sample(totals);
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocation = totals.blocks;
    stats.allocated_bytes = totals.bytes;
    stats.requested_bytes = totals.requested;
    stats.active = with_pending(totals.blocks, sampled_[ACTIVE], sampled_[PENDING_BLOCKS]);
    stats.active_bytes = with_pending(totals.bytes, sampled_[ACTIVE_BYTES], sampled_[PENDING_BYTES]);
    stats.segment = sampled_[SEGMENTS];
    stats.inactive_split = sampled_[SPLITS];
    stats.inactive_split_bytes = sampled_[SPLIT_BYTES];
    stats.reserved_bytes = sampled_[RESERVED];
    for (const auto &[id, reserved] : private_pools_) compat::set_reserved_in_private_pool(stats, id, reserved);

    auto &[all, small, large] = stats.reserved_bytes;
    all.current = own.held_bytes;
    all.peak = own.peak_held_bytes;
    // Others may have taken over memory that was reserved, which counts as freed too.
    const int64_t growth = own.held_bytes - before_.held;
    all.freed = std::max<int64_t>(pool_.released() - before_.released, -growth);
    all.allocated = all.freed + growth;
    large.peak = std::max(large.peak, all.peak - small.peak);

    stats.num_device_alloc = (all.allocated + PAGE - 1) / PAGE;
    stats.num_device_free = (all.freed + PAGE - 1) / PAGE;
    stats.num_alloc_retries = own.retries - before_.retries + retries_;
    stats.num_sync_all_streams = stats.num_alloc_retries + trims_;
    stats.num_ooms = failures_;
    stats.max_split_size = -1;
    return stats;
  }

  [[gnu::cold]] void reset_peaks() {
    const std::lock_guard lock(mutex_);
    reset(&Stat::reset_peak);
    if (!pool_.is_open()) return;
    check(ebbpool_reset_peaks(pool_.get()), "reset the pool's peaks");
    check(ebbpool_client_reset_peak(pool_.get(), pool_.client()), "reset PyTorch's peak");
  }

  [[gnu::cold]] void reset_sums() {
    const std::lock_guard lock(mutex_);
    reset(&Stat::reset_accumulated);
    const ebbpool_client_stats own = pool_.own_stats();
    before_ = {own.held_bytes, pool_.released(), own.retries};
    failures_ = retries_ = trims_ = 0;
  }

  // Tells the profiler of an allocation, or with a negative size of a free.
  [[gnu::always_inline]] void changed(void *pointer, int64_t size) {
    if (c10::memoryProfilingEnabled()) tell_profiler(pointer, size);
  }

  void failed(size_t size) {
    ++failures_;
    c10::reportOutOfMemoryToProfiler(size, allocated(), pool_.own_stats().held_bytes, device());
  }

  // The pool counts its own.
  void retried_elsewhere() { ++retries_; }

  void trimmed() {
    const std::lock_guard lock(mutex_);
    ++trims_;
    last_sample_ = {};
  }

 private:
  enum Figure { SEGMENTS, RESERVED, SPLITS, SPLIT_BYTES, ACTIVE, ACTIVE_BYTES, PENDING_BLOCKS, PENDING_BYTES, FIGURES };

  // For all, small and large blocks.
  using Values = std::array<int64_t, 3>;

  static constexpr int64_t PAGE = 2 << 20;
  // `memory_allocated()` reads all the statistics, and a sample visits every block. Past a few blocks, one is kept for
  // many times as long as it takes.
  static constexpr int64_t FEW_BLOCKS = 256;
  static constexpr std::chrono::microseconds SAMPLE_LIFE_PER_BLOCK{20};

  void sample(const Totals &totals) {
    const int64_t blocks = totals.blocks.front().current;
    if (blocks > FEW_BLOCKS && Clock::now() < last_sample_ + blocks * SAMPLE_LIFE_PER_BLOCK) return;
    std::array<Values, FIGURES> now{};
    std::map<c10::MempoolId_t, Values> in_private_pools;
    for (const caching::SegmentInfo &segment : segments_.all()) {
      const auto add = [&](Values &values, size_t amount) {
        values[0] += amount;
        values[segment.is_large ? 2 : 1] += amount;
      };
      add(now[SEGMENTS], 1);
      add(now[RESERVED], segment.total_size);
      const c10::MempoolId_t id = segment.owner_private_pool_id;
      if (id != c10::MempoolId_t{0, 0}) add(in_private_pools[id], segment.total_size);
      for (const auto &block : segment.blocks) {
        const auto count = [&](Figure number, Figure bytes) { add(now[number], 1), add(now[bytes], block.size); };
        if (block.active) count(ACTIVE, ACTIVE_BYTES);
        if (block.active && !block.allocated) count(PENDING_BLOCKS, PENDING_BYTES);
        if (!block.active && segment.blocks.size() > 1) count(SPLITS, SPLIT_BYTES);
      }
    }
    for (int figure = 0; figure < FIGURES; ++figure) follow(sampled_[figure], now[figure]);
    for (const auto &entry : in_private_pools) private_pools_[entry.first];
    for (auto &[id, reserved] : private_pools_) follow(reserved, in_private_pools[id]);
    last_sample_ = Clock::now();
  }

  static void follow(StatArray &stats, const Values &values) {
    for (size_t type = 0; type < values.size(); ++type) {
      const int64_t change = values[type] - stats[type].current;
      change > 0 ? stats[type].increase(change) : stats[type].decrease(-change);
    }
  }

  static StatArray with_pending(StatArray stats, const StatArray &active, const StatArray &pending) {
    for (size_t type = 0; type < stats.size(); ++type) {
      stats[type].current += pending[type].current;
      stats[type].freed = std::max<int64_t>(stats[type].freed - pending[type].current, 0);
      stats[type].peak = std::max({stats[type].peak, stats[type].current, active[type].peak});
    }
    return stats;
  }

  void reset(void (Stat::*reset)()) {
    last_sample_ = {};
    sample(ledger_.totals(pool_.device()));
    ledger_.reset(pool_.device(), reset);
    const auto reset_all = [&](StatArray &stats) {
      for (Stat &stat : stats) (stat.*reset)();
    };
    for (StatArray &stats : sampled_) reset_all(stats);
    for (auto &entry : private_pools_) reset_all(entry.second);
    std::erase_if(private_pools_, [](const auto &entry) { return entry.second.front().peak == 0; });
  }

  [[gnu::cold]] void tell_profiler(void *pointer, int64_t size) {
    c10::reportMemoryUsageToProfiler(pointer, size, allocated(), pool_.own_stats().held_bytes, device());
  }

  size_t allocated() { return ledger_.totals(pool_.device()).bytes.front().current; }

  c10::Device device() const { return {c10::kCUDA, pool_.device()}; }

  Pool &pool_;
  Ledger &ledger_;
  Segments &segments_;
  std::atomic<uint64_t> failures_{0}, retries_{0};
  std::mutex mutex_;
  uint64_t trims_ = 0;
  // The pool's, when the sums were last reset.
  struct {
    uint64_t held, released, retries;
  } before_{};
  std::array<StatArray, FIGURES> sampled_{};
  std::map<c10::MempoolId_t, StatArray> private_pools_;
  Clock::time_point last_sample_;
};

}  // namespace ebbpool_torch

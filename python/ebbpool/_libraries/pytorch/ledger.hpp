// PyTorch's live blocks, and their exact totals. The pool's own statistics include other libraries' blocks.
//
// Nothing is called with the lock held, so a collector may free tensors in the middle of an allocation.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/flat_hash_map.h>
#include <ebbpool.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace ebbpool_torch {

// As PyTorch's allocator and the pool round a request.
inline size_t rounded(size_t size) { return (size + 511) / 512 * 512; }

class CustomPool;

// Where a block comes from: a graph pool, a custom pool, or with neither the pool itself.
struct Source {
  ebbpool_graph_pool graph_pool = 0;
  // It outlives its live blocks.
  CustomPool *custom = nullptr;

  bool operator==(const Source &) const = default;
};

struct Block {
  // Not an aggregate, which compilers clear with a string instruction that takes as long as all else here.
  Block(size_t size, c10::cuda::CUDAStream on, Source from = {}) : requested(size), stream(on), source(from) {}

  ebbpool_block memory{};
  size_t requested;
  // The stream that allocated it, which also gives its device.
  c10::cuda::CUDAStream stream;
  Source source;
  // Whether the history has its stack.
  bool has_context = false;
  // Whether its free is up to other processes too.
  bool is_exported = false;

  void *pointer() const { return memory.pointer; }

  uintptr_t address() const { return reinterpret_cast<uintptr_t>(memory.pointer); }

  c10::DeviceIndex device() const { return stream.device_index(); }

  size_t size() const { return rounded(requested); }

  // Where PyTorch's statistics draw the line.
  bool is_large() const { return size() > (1 << 20); }
};

enum BlockState { FREE, LIVE, PENDING };

// Extends `segment` by a block, or by more of the free one at its end.
inline void add_block(c10::cuda::CUDACachingAllocator::SegmentInfo &segment, size_t size, size_t requested,
                      BlockState state) {
  if (state != FREE || segment.blocks.empty() || segment.blocks.back().active) segment.blocks.emplace_back();
  auto &block = segment.blocks.back();
  block.size += size;
  block.requested_size = requested;
  block.allocated = state == LIVE;
  block.active = state != FREE;
  segment.total_size += size;
  segment.requested_size += requested;
  segment.allocated_size += block.allocated ? size : 0;
  segment.active_size += block.active ? size : 0;
}

// The other streams that a block's free waits for.
using Users = std::vector<c10::cuda::CUDAStream>;

inline void add_user(Users &users, const Block &block, c10::cuda::CUDAStream user) {
  if (user != block.stream && std::find(users.begin(), users.end(), user) == users.end()) users.push_back(user);
}

// It needs one atomic instruction where a mutex needs two, and is nearly always held for a few nanoseconds.
class SpinLock {
 public:
  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) wait();
  }

  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  // Only a sleep lets a holder of lower priority run.
  [[gnu::cold]] void wait() {
    for (int tries = 0; held_.exchange(true, std::memory_order_acquire); ++tries) {
      if (tries < 100) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(50));
      }
    }
  }

  std::atomic<bool> held_{false};
};

struct Totals {
  c10::CachingAllocator::StatArray blocks, bytes, requested;
};

class Ledger {
 public:
  [[gnu::always_inline]] void add(const Block &block) {
    const std::lock_guard lock(mutex_);
    count(block, [](Stat &stat, size_t amount) { stat.increase(amount); });
    blocks_.emplace(block.pointer(), block);
  }

  [[gnu::always_inline]] std::optional<Block> remove(void *pointer, Users &users) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(pointer);
    if (found == blocks_.end()) return std::nullopt;
    const Block block = found->second;
    blocks_.erase(found);
    count(block, [](Stat &stat, size_t amount) { stat.decrease(amount); });
    if (const auto used = users_.empty() ? users_.end() : users_.find(pointer); used != users_.end()) {
      users = std::move(used->second);
      users_.erase(used);
    }
    return block;
  }

  // Ignores memory that is not PyTorch's, such as that of a tensor from DLPack.
  void record(void *pointer, c10::cuda::CUDAStream stream) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(pointer);
    if (found != blocks_.end()) add_user(users_[pointer], found->second, stream);
  }

  void mark_exported(void *pointer) {
    const std::lock_guard lock(mutex_);
    if (const auto found = blocks_.find(pointer); found != blocks_.end()) found->second.is_exported = true;
  }

  std::optional<Block> try_find(void *pointer) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(pointer);
    return found == blocks_.end() ? std::nullopt : std::optional(found->second);
  }

  Block find(void *pointer) {
    const std::optional<Block> block = try_find(pointer);
    TORCH_CHECK(block, pointer, " was not allocated by PyTorch from ebbpool: clone the tensor");
    return *block;
  }

  // Its blocks from `source`, or from any.
  std::vector<Block> on_device(c10::DeviceIndex device, std::optional<Source> source = std::nullopt) {
    const std::lock_guard lock(mutex_);
    std::vector<Block> chosen;
    for (const auto &[pointer, block] : blocks_) {
      if (block.device() == device && (!source || block.source == source)) chosen.push_back(block);
    }
    return chosen;
  }

  Totals totals(c10::DeviceIndex device) {
    const std::lock_guard lock(mutex_);
    return totals_[device];
  }

  void reset(c10::DeviceIndex device, void (c10::CachingAllocator::Stat::*reset)()) {
    const std::lock_guard lock(mutex_);
    Totals &totals = totals_[device];
    for (auto *stats : {&totals.blocks, &totals.bytes, &totals.requested}) {
      for (Stat &stat : *stats) (stat.*reset)();
    }
  }

 private:
  using Stat = c10::CachingAllocator::Stat;
  using StatType = c10::CachingAllocator::StatType;

  template <class Change>
  [[gnu::always_inline]] void count(const Block &block, Change change) {
    Totals &totals = totals_[block.device()];
    for (StatType type : {StatType::AGGREGATE, block.is_large() ? StatType::LARGE_POOL : StatType::SMALL_POOL}) {
      change(totals.blocks[static_cast<size_t>(type)], 1);
      change(totals.bytes[static_cast<size_t>(type)], block.size());
      change(totals.requested[static_cast<size_t>(type)], block.requested);
    }
  }

  SpinLock mutex_;
  ska::flat_hash_map<void *, Block> blocks_;
  // Few blocks have any.
  ska::flat_hash_map<void *, Users> users_;
  std::array<Totals, C10_COMPILE_TIME_MAX_GPUS> totals_;
};

}  // namespace ebbpool_torch

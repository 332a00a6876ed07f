// PyTorch as a client of one device's default pool, which is taken on first use and kept until the process ends.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <ebbpool.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <mutex>

#include "compat.hpp"
#include "errors.hpp"
#include "ranges.hpp"

extern "C" void ebbpool_python_adopt(const ebbpool_pool *pool);

namespace ebbpool_torch {

// What the driver has left on the current device. Asking also gives the thread its context, and is safe in a capture.
inline size_t device_free_bytes() {
  size_t free = 0, total = 0;
  C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
  return free;
}

// PyTorch's allocator runs these before it grows. One frees the tensors that other processes are done with.
inline void run_free_callbacks(const ebbpool_out_of_memory *, void *) noexcept {
  without_throwing([] {
    auto *const registry = c10::FreeCudaMemoryCallbacksRegistry();
    for (const auto &name : registry->Keys()) registry->Create(name)->Execute();
  });
}

class Pool {
 public:
  explicit Pool(c10::DeviceIndex device) : device_(device) {}

  c10::DeviceIndex device() const { return device_; }

  bool is_open() const { return pool_.load() != nullptr; }

  [[gnu::always_inline]] const ebbpool_pool *get() {
    const ebbpool_pool *pool = pool_.load();
    return pool ? pool : open();
  }

  [[gnu::always_inline]] ebbpool_client client() { return get(), client_; }

  // Zeros until the pool is used: asking about a device must not make a context on it.
  ebbpool_stats stats() {
    ebbpool_stats stats{};
    if (is_open()) check(ebbpool_get_stats(get(), &stats, sizeof stats), "read the pool's statistics");
    return stats;
  }

  // PyTorch's share of those.
  ebbpool_client_stats own_stats() {
    ebbpool_client_stats stats{};
    if (is_open()) check(ebbpool_client_get_stats(get(), client_, &stats, sizeof stats), "read PyTorch's statistics");
    return stats;
  }

  // All that has been given back, by the pool and to other allocators.
  uint64_t released() { return stats().released_bytes + removed_external_; }

  // Counts memory from another allocator against the limits, and says whether they have room for it.
  bool add_external(size_t bytes) {
    const ebbpool_status status = ebbpool_client_add_external(get(), client(), bytes);
    if (status != EBBPOOL_OUT_OF_MEMORY) check(status, "count the memory of another allocator");
    return status == EBBPOOL_OK;
  }

  void remove_external(size_t bytes, bool was_used) {
    check(ebbpool_client_remove_external(get(), client(), bytes), "count the memory of another allocator");
    if (was_used) removed_external_ += bytes;
  }

  // What is held for PyTorch, other than its live blocks outside graph pools.
  Ranges ranges(bool only_pending) {
    Ranges ranges;
    if (!is_open()) return ranges;
    const auto add = [](const Range *range, void *all) noexcept { static_cast<Ranges *>(all)->push_back(*range); };
    check(ebbpool_client_visit_ranges(get(), client_, only_pending, add, &ranges), "list the pool's memory");
    sort(ranges);
    return ranges;
  }

  // About the largest request that can succeed. Free memory need not be in one piece.
  size_t room() {
    const c10::cuda::CUDAGuard guard(device_);
    const uint64_t limit = describe(get()).limit_bytes;
    const ebbpool_stats now = stats();
    const ebbpool_client_stats own = own_stats();
    const auto left = [](uint64_t all, uint64_t used) { return all - std::min(all, used); };
    const uint64_t most = std::min(left(limit, now.external_bytes), now.held_bytes + device_free_bytes());
    const uint64_t on_device = left(now.live_bytes, now.suspended_bytes + now.discarded_bytes + now.spilled_bytes);
    return std::min(left(most, on_device), left(own.limit_bytes, own.live_bytes));
  }

  double fraction() const { return fraction_; }

  void set_fraction(double fraction) {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "the memory fraction must be from 0 to 1, not ", fraction);
    apply_fraction(get(), fraction);
    fraction_ = fraction;
  }

 private:
  void apply_fraction(const ebbpool_pool *pool, double fraction) {
    const auto total = static_cast<double>(describe(pool).device_total_bytes);
    const uint64_t limit = fraction < 1 ? static_cast<uint64_t>(fraction * total) : EBBPOOL_NONE;
    check(ebbpool_client_set_limit(pool, client_, limit), "set the memory fraction");
  }

  static ebbpool_pool_info describe(const ebbpool_pool *pool) {
    ebbpool_pool_info info{};
    check(ebbpool_pool_describe(pool, &info, sizeof info), "describe the pool");
    return info;
  }

  [[gnu::cold, gnu::noinline]] const ebbpool_pool *open() {
    const c10::cuda::CUDAGuard guard(device_);
    device_free_bytes();
    ebbpool_pool *pool = nullptr;
    check(ebbpool_default_pool(device_, &pool), "make the device's pool");
    std::unique_ptr<ebbpool_pool, decltype(&ebbpool_pool_release)> count(pool, ebbpool_pool_release);
    TORCH_CHECK(describe(pool).on_gpu, "PyTorch needs GPU memory, but ebbpool's default pool is on the host backend: ",
                "unset EBBPOOL_BACKEND");
    ebbpool_python_adopt(pool);

    const std::lock_guard lock(opening_);
    if (!is_open()) {
      check(ebbpool_client_open(pool, "torch", EBBPOOL_SPARE_COLLECTIONS, &client_), "join the device's pool");
      check(ebbpool_on_out_of_memory(pool, run_free_callbacks, nullptr, nullptr, nullptr), "add a callback");
      if (fraction_ < 1) apply_fraction(pool, fraction_);
      pool_ = count.release();
    }
    return pool_;
  }

  const c10::DeviceIndex device_;
  std::mutex opening_;
  std::atomic<const ebbpool_pool *> pool_{nullptr};
  // Written before `pool_`.
  ebbpool_client client_ = 0;
  std::atomic<uint64_t> removed_external_{0};
  // Read as PyTorch starts CUDA, which is when its own allocator reads it.
  std::atomic<double> fraction_{compat::configured_fraction()};
};

}  // namespace ebbpool_torch

// Allocates and frees PyTorch's blocks on every device. This is the fast path.
//
// No lock is held while the pool allocates, as its collectors free tensors and may allocate more.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <vector>

#include "history.hpp"
#include "ledger.hpp"
#include "pool.hpp"
#include "private_pools.hpp"
#include "reports.hpp"
#include "segments.hpp"
#include "streams.hpp"

namespace ebbpool_torch {

struct Device {
  Device(c10::DeviceIndex index, Ledger &ledger, Trackers &trackers)
      : pool(index),
        private_pools(pool, trackers),
        segments(pool, ledger, private_pools),
        reports(pool, ledger, segments) {}

  Pool pool;
  Streams streams{pool};
  PrivatePools private_pools;
  Segments segments;
  Reports reports;
};

class Memory {
 public:
  using Observer = c10::cuda::CUDACachingAllocator::OutOfMemoryObserver;

  [[gnu::cold, gnu::noinline]] Memory() {}

  Ledger ledger;
  History history{ledger};
  Trackers trackers;

  // PyTorch calls this once, as it starts CUDA.
  void start(int device_count) {
    if (device_count_ > 0) return;
    for (int index = 0; index < device_count; ++index) {
      devices_.push_back(std::make_unique<Device>(index, ledger, trackers));
      devices_.back()->private_pools.set_caching(is_caching_);
    }
    const auto abandon = [] { abandoned_ = true; };
    pthread_atfork(nullptr, nullptr, abandon);
    std::atexit(abandon);
    device_count_ = device_count;
  }

  // In the child of a fork and at exit, the driver is gone and a lock may be held for ever. Frees then do nothing.
  static bool is_abandoned() { return abandoned_.load(); }

  int device_count() const { return device_count_.load(); }

  [[gnu::always_inline]] Device &device(c10::DeviceIndex index) {
    TORCH_CHECK(index >= 0 && index < device_count(), "there is no device ", int{index}, " among the ", device_count(),
                " that PyTorch has started");
    return *devices_[index];
  }

  void *allocate(size_t size, c10::cuda::CUDAStream stream) {
    if (size == 0) return nullptr;
    TORCH_CHECK(!is_abandoned(), "CUDA does not survive a fork or the exit: start processes with the 'spawn' method");
    Device &on = device(stream.device_index());
    const ebbpool_stream handle = on.streams.attach(stream);
    Block block(size, stream);
    if (on.private_pools.is_routing() || history.is_on()) [[unlikely]] return allocate_slowly(on, block);
    if (const ebbpool_status status = take_from_pool(on, block, handle); status != EBBPOOL_OK) [[unlikely]] {
      take_after_failure(on, block, status);
    }
    ledger.add(block);
    on.reports.changed(block.pointer(), block.size());
    return block.pointer();
  }

  // Throws only for a pointer that is not live. Destructors call it, also after a fault on the device.
  void free(void *pointer) {
    if (!pointer || is_abandoned()) return;
    Users users;
    if (history.is_on()) [[unlikely]] return free_slowly(pointer, history.remove(pointer, users), users);
    std::optional<Block> block = ledger.remove(pointer, users);
    if (!block || block->source != Source{}) [[unlikely]] return free_slowly(pointer, block, users);
    Device &on = device(block->device());
    without_throwing([&]() __attribute__((always_inline)) {
      on.streams.add_current_user(*block, users);
      on.streams.free(*block, users);
      on.reports.changed(pointer, -static_cast<int64_t>(block->size()));
    });
  }

  // Makes a block of a private pool live again.
  [[gnu::cold]] void revive(const Block &old) {
    Device &on = device(old.device());
    Block block(old.requested, old.stream, old.source);
    block.memory.pointer = old.pointer();
    if (block.source.custom) {
      block.source.custom->poll(true);
      block.source.custom->revive(block);
    } else {
      check(ebbpool_client_allocate_at(on.pool.get(), on.pool.client(), block.pointer(), block.size(),
                                       on.streams.attach(block.stream), block.source.graph_pool),
            "restore a checkpoint of a graph pool");
    }
    add(on, block);
  }

  [[gnu::cold]] void trim() {
    for (int index = 0; index < device_count() && !is_abandoned(); ++index) {
      if (device(index).pool.is_open()) trim(device(index)), device(index).reports.trimmed();
    }
  }

  bool is_caching() const { return is_caching_; }

  void set_caching(bool caching) {
    is_caching_ = caching;
    for (int index = 0; index < device_count(); ++index) device(index).private_pools.set_caching(caching);
  }

  void observe_failures(Observer observer) {
    const std::lock_guard lock(observing_);
    observers_.push_back(std::make_shared<Observer>(std::move(observer)));
  }

 private:
  // With a route or a history.
  [[gnu::noinline]] void *allocate_slowly(Device &on, Block &block) {
    block.source = on.private_pools.route(block.stream.stream());
    if (block.source.custom) {
      take_from_custom_pool(on, block);
    } else if (const ebbpool_status status = take_from_pool(on, block, block.stream.stream()); status != EBBPOOL_OK) {
      take_after_failure(on, block, status);
    }
    add(on, block);
    return block.pointer();
  }

  // With a private pool, a history or a bad pointer.
  [[gnu::noinline]] void free_slowly(void *pointer, std::optional<Block> block, Users &users) {
    TORCH_CHECK(block, "cannot free ", pointer, ": PyTorch did not allocate it from ebbpool, or has already freed it");
    Device &on = device(block->device());
    without_throwing([&] {
      // A private pool has to place its blocks as PyTorch's own would.
      if (block->source == Source{}) on.streams.add_current_user(*block, users);
      if (history.is_on() && users.empty()) history.complete(*block);
      block->source.custom ? free_to_custom_pool(on, *block, users) : on.streams.free(*block, users);
      on.reports.changed(pointer, -static_cast<int64_t>(block->size()));
    });
  }

  [[gnu::noinline]] void add(Device &on, const Block &block) {
    history.is_on() ? history.add(block, on.segments) : ledger.add(block);
    on.reports.changed(block.pointer(), block.size());
  }

  [[gnu::always_inline]] static ebbpool_status take_from_pool(Device &on, Block &block, ebbpool_stream stream) {
    return ebbpool_client_allocate_block(on.pool.get(), on.pool.client(), block.requested, stream,
                                         block.source.graph_pool, nullptr, &block.memory);
  }

  // The last resorts: the segments of custom pools that are gone, and the free memory of private pools that lend it.
  [[gnu::cold]] void take_after_failure(Device &on, Block &block, ebbpool_status status) {
    const std::string cause = ebbpool_last_error();
    TORCH_CHECK(status == EBBPOOL_OUT_OF_MEMORY, "ebbpool could not allocate ", block.requested, " bytes: ", cause);
    const auto take = [&] { return take_from_pool(on, block, block.stream.stream()) == EBBPOOL_OK; };
    if (on.private_pools.trim_custom_pools() && take()) return;
    const bool may_borrow =
        block.source == Source{} && block.requested < ONE_EXBIBYTE && !on.private_pools.is_capturing();
    for (const c10::MempoolId_t &lender : may_borrow ? on.private_pools.lenders() : std::vector<c10::MempoolId_t>{}) {
      block.source = on.private_pools.retain(lender);
      const bool is_taken = block.source.custom ? block.source.custom->reuse(block) : take();
      on.private_pools.release(lender);
      if (is_taken) return;
    }
    fail(on, block, cause);
  }

  [[gnu::cold]] void take_from_custom_pool(Device &on, Block &block) {
    CustomPool &custom = *block.source.custom;
    std::string cause = "no device has that much";
    if (block.requested >= ONE_EXBIBYTE) fail(on, block, cause);
    const bool may_wait = !on.private_pools.is_capturing();
    if (may_wait) custom.poll(false);
    if (custom.reuse(block)) return;
    try {
      if (custom.grow(block, cause)) return;
    } catch (const std::exception &) {
      // NCCL's allocator throws when the device is full. Any other fault comes again below.
      cudaGetLastError();
    }
    on.reports.retried_elsewhere();
    if (may_wait) custom.poll(true);
    if (custom.reuse(block)) return;
    trim(on);
    if (!custom.grow(block, cause)) fail(on, block, cause);
  }

  [[gnu::cold]] static void free_to_custom_pool(Device &on, const Block &block, const Users &users) {
    // The last free of one that has been released lets another thread destroy it.
    const PrivatePools::CustomPools kept = on.private_pools.custom_pools();
    CustomPool &custom = *block.source.custom;
    custom.free(block, users);
    if ((users.empty() && custom.caches()) || on.private_pools.is_capturing()) return;
    custom.caches() ? custom.poll(false) : void(custom.release_idle());
  }

  void trim(Device &on) {
    on.private_pools.end_failed_captures();
    on.private_pools.trim_custom_pools();
    check(ebbpool_client_trim(on.pool.get(), on.pool.client()), "empty the cache");
    if (history.is_on()) history.trimmed(on.segments);
  }

  // An observer may take a snapshot, which then has the failure.
  [[noreturn, gnu::cold]] void fail(Device &on, const Block &request, const std::string &cause) {
    const size_t size = request.requested;
    size_t free = 0, total = 0;
    C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
    on.reports.failed(size);
    if (history.is_on()) history.failed(request, free, on.segments);
    std::unique_lock lock(observing_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto &observer : observers) {
      (*observer)(on.pool.device(), size, static_cast<size_t>(on.pool.fraction() * total), free);
    }
    throw_out_of_memory(describe_request(size, on.pool.device(), free, total), cause);
  }

  static inline std::atomic<bool> abandoned_{false};
  std::atomic<int> device_count_{0};
  std::atomic<bool> is_caching_{true};
  std::vector<std::unique_ptr<Device>> devices_;
  std::mutex observing_;
  std::vector<std::shared_ptr<Observer>> observers_;
};

// Never destroyed, as tensors outlive static objects.
[[gnu::always_inline]] inline Memory &memory() {
  static Memory *const only = new Memory;
  return *only;
}

inline void delete_block(void *pointer) noexcept {
  without_throwing([pointer] { memory().free(pointer); });
}

[[gnu::always_inline]] inline c10::DataPtr owning(void *pointer, c10::DeviceIndex device) {
  return {pointer, pointer, delete_block, c10::Device(c10::kCUDA, device)};
}

}  // namespace ebbpool_torch

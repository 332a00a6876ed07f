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

#include "graph_pools.hpp"
#include "ledger.hpp"
#include "pool.hpp"
#include "reports.hpp"
#include "streams.hpp"

namespace ebbpool_torch {

struct Device {
  Device(c10::DeviceIndex index, Ledger &ledger) : pool(index), reports(pool, ledger) {}

  Pool pool;
  Streams streams{pool};
  GraphPools graph_pools{pool};
  Reports reports;
};

class Memory {
 public:
  using Observer = c10::cuda::CUDACachingAllocator::OutOfMemoryObserver;

  Ledger ledger;

  // PyTorch calls this once, as it starts CUDA.
  void start(int device_count) {
    if (device_count_ > 0) return;
    for (int index = 0; index < device_count; ++index) devices_.push_back(std::make_unique<Device>(index, ledger));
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
    const ebbpool_graph_pool graph_pool = on.graph_pools.route(static_cast<cudaStream_t>(handle)).value_or(0);
    Block block{{}, size, stream, graph_pool};
    const ebbpool_status status = ebbpool_client_allocate_block(on.pool.get(), on.pool.client(), size, handle,
                                                                graph_pool, nullptr, &block.memory);
    if (status != EBBPOOL_OK) fail(on, size, status);
    ledger.add(block);
    on.reports.changed(block.pointer(), block.size());
    return block.pointer();
  }

  // Throws only for a pointer that is not live. Destructors call it, also after a fault on the device.
  void free(void *pointer) {
    if (!pointer || is_abandoned()) return;
    Users users;
    std::optional<Block> block = ledger.remove(pointer, users);
    TORCH_CHECK(block, "cannot free ", pointer, ": PyTorch did not allocate it from ebbpool, or has already freed it");
    Device &on = device(block->device());
    without_throwing([&] {
      // A graph pool has to place its blocks as PyTorch's own would.
      if (!block->graph_pool) on.streams.add_current_user(*block, users);
      on.streams.free(*block, users);
      on.reports.changed(pointer, -static_cast<int64_t>(block->size()));
    });
  }

  // Makes a block of a graph pool live again.
  void revive(const Block &block) {
    Device &on = device(block.device());
    const ebbpool_stream handle = on.streams.attach(block.stream);
    check(ebbpool_client_allocate_at(on.pool.get(), on.pool.client(), block.pointer(), block.size(), handle,
                                     block.graph_pool),
          "restore a checkpoint of a graph pool");
    ledger.add({{block.pointer(), false, {}}, block.requested, block.stream, block.graph_pool});
    on.reports.changed(block.pointer(), block.size());
  }

  void trim() {
    for (int index = 0; index < device_count() && !is_abandoned(); ++index) {
      Device &on = device(index);
      if (!on.pool.is_open()) continue;
      on.graph_pools.end_failed_captures();
      check(ebbpool_client_trim(on.pool.get(), on.pool.client()), "empty the cache");
    }
  }

  void observe_failures(Observer observer) {
    const std::lock_guard lock(observing_);
    observers_.push_back(std::make_shared<Observer>(std::move(observer)));
  }

 private:
  [[noreturn, gnu::cold]] void fail(Device &on, size_t size, ebbpool_status status) {
    const std::string cause = ebbpool_last_error();
    TORCH_CHECK(status == EBBPOOL_OUT_OF_MEMORY, "ebbpool could not allocate ", size, " bytes: ", cause);
    on.reports.failed(size);
    std::unique_lock lock(observing_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto &observer : observers) {
      size_t free = 0, total = 0;
      C10_CUDA_CHECK(cudaMemGetInfo(&free, &total));
      (*observer)(on.pool.device(), size, static_cast<size_t>(on.pool.fraction() * total), free);
    }
    throw_out_of_memory(cause);
  }

  static inline std::atomic<bool> abandoned_{false};
  std::atomic<int> device_count_{0};
  std::vector<std::unique_ptr<Device>> devices_;
  std::mutex observing_;
  std::vector<std::shared_ptr<Observer>> observers_;
};

// Never destroyed, as tensors outlive static objects.
inline Memory &memory() {
  static Memory *const only = new Memory;
  return *only;
}

inline void delete_block(void *pointer) noexcept {
  without_throwing([pointer] { memory().free(pointer); });
}

inline c10::DataPtr owning(void *pointer, c10::DeviceIndex device) {
  return {pointer, pointer, delete_block, c10::Device(c10::kCUDA, device)};
}

}  // namespace ebbpool_torch

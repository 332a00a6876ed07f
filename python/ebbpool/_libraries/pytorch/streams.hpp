// Tells one device's pool about PyTorch's streams, and frees a block after all those that have used it.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <vector>

#include "ledger.hpp"
#include "pool.hpp"

namespace ebbpool_torch {

// PyTorch numbers its own streams with small odd ids, and the default one 0. An external one's id is its address.
constexpr c10::StreamId STREAM_IDS = 1 << 10;

// An external stream may be destroyed at any time. PyTorch's own never are.
inline bool is_external(c10::cuda::CUDAStream stream) {
  const c10::StreamId id = stream.id();
  return id != 0 && (id % 2 != 1 || id >= STREAM_IDS);
}

class Streams {
 public:
  explicit Streams(Pool &pool) : pool_(pool) {}

  [[gnu::always_inline]] ebbpool_stream attach(c10::cuda::CUDAStream stream) {
    cudaStream_t handle = stream.stream();
    if (handle && !is_external(stream) && !attached_[stream.id()].load()) {
      check(ebbpool_client_attach(pool_.get(), pool_.client(), handle), "attach a stream");
      attached_[stream.id()] = true;
      any_attached_ = true;
    }
    return handle;
  }

  // The stream that is current at a free counts as recorded. An external one may be gone by then.
  [[gnu::always_inline]] void add_current_user(const Block &block, Users &users) const {
    if (!any_attached_.load()) return;
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(block.device());
    if (!is_external(current)) add_user(users, block, current);
  }

  [[gnu::always_inline]] void free(Block &block, const Users &users) {
    if (!users.empty()) return free_after(block, users);
    check(ebbpool_client_free_block(pool_.get(), pool_.client(), &block.memory, nullptr), "free a tensor");
  }

 private:
  [[gnu::noinline]] void free_after(Block &block, const Users &users) {
    const ebbpool_pool *pool = pool_.get();
    check(ebbpool_client_list_block(pool, &block.memory), "free a tensor");
    std::vector<ebbpool_stream> streams;
    bool may_be_gone = false;
    for (c10::cuda::CUDAStream user : users) {
      const bool is_here = user.device_index() == pool_.device();
      streams.push_back(is_here ? attach(user) : follow(user));
      may_be_gone |= is_here && is_external(user);
    }
    check(may_be_gone ? ebbpool_client_free_after_device(pool, pool_.client(), block.pointer())
                      : ebbpool_client_free(pool, pool_.client(), block.pointer(), streams.data(), streams.size()),
          "free a tensor");
  }

  // A stream of this device that waits for what is now queued on one of another device.
  ebbpool_stream follow(c10::cuda::CUDAStream remote) {
    const std::lock_guard lock(following_);
    if (!follower_) check(ebbpool_stream_create(pool_.get(), EBBPOOL_FENCE_EVERY_FREE, &follower_), "create a stream");
    c10::cuda::CUDAGuard guard(remote.device_index());
    cudaEvent_t event = nullptr;
    C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    const std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)> owner(event, cudaEventDestroy);
    C10_CUDA_CHECK(cudaEventRecord(event, remote.stream()));
    guard.set_index(pool_.device());
    C10_CUDA_CHECK(cudaStreamWaitEvent(static_cast<cudaStream_t>(follower_), event, 0));
    return follower_;
  }

  Pool &pool_;
  std::array<std::atomic<bool>, STREAM_IDS> attached_{};
  std::atomic<bool> any_attached_{false};
  std::mutex following_;
  ebbpool_stream follower_ = nullptr;
};

}  // namespace ebbpool_torch

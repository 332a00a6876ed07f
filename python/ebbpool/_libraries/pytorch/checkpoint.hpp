// Which blocks of a private pool were live at one moment.
//
// A replay allocates nothing, so before mode="reduce-overhead" records a graph that follows one, it puts the private
// pool back as that one's capture left it.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <vector>

#include "memory.hpp"

namespace ebbpool_torch {

class Checkpoint final : public c10::cuda::CUDACachingAllocator::AllocatorState {
 public:
  Checkpoint(c10::DeviceIndex device, c10::MempoolId_t id)
      : device_(device),
        id_(id),
        source_(memory().device(device).private_pools.get(id)),
        live_(memory().ledger.on_device(device, source_)) {}

  c10::cuda::CUDACachingAllocator::CheckpointDelta restore() const {
    TORCH_CHECK(memory().device(device_).private_pools.get(id_) == source_, "the checkpoint's pool has been released");
    if (has_exported_block()) check(ebbpool_ipc_collect(), "free what other processes have closed");
    TORCH_CHECK(!has_exported_block(), "cannot restore a checkpoint of a graph pool while one of its tensors is shared ",
                "with another process: drop it in both, or send a clone() of a graph's output");
    c10::cuda::CUDACachingAllocator::CheckpointDelta delta;
    for (const Block &block : memory().ledger.on_device(device_, source_)) {
      memory().free(block.pointer());
      delta.ptrs_freed.push_back(block.pointer());
    }
    for (const Block &block : live_) {
      memory().revive(block);
      delta.dataptrs_allocd.push_back(owning(block.pointer(), device_));
    }
    return delta;
  }

 private:
  bool has_exported_block() const {
    return std::ranges::any_of(memory().ledger.on_device(device_, source_), &Block::is_exported);
  }

  const c10::DeviceIndex device_;
  const c10::MempoolId_t id_;
  const Source source_;
  const std::vector<Block> live_;
};

}  // namespace ebbpool_torch

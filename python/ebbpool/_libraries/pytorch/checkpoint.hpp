// Which blocks of a graph pool were live at one moment.
//
// A replay allocates nothing, so before mode="reduce-overhead" records a graph that follows one, it puts the graph pool
// back as that one's capture left it.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <vector>

#include "memory.hpp"

namespace ebbpool_torch {

class Checkpoint final : public c10::cuda::CUDACachingAllocator::AllocatorState {
 public:
  Checkpoint(c10::DeviceIndex device, c10::MempoolId_t id)
      : device_(device),
        graph_pool_(memory().device(device).graph_pools.get(id)),
        live_(memory().ledger.in_graph_pool(device, graph_pool_)) {}

  c10::cuda::CUDACachingAllocator::CheckpointDelta restore() const {
    c10::cuda::CUDACachingAllocator::CheckpointDelta delta;
    for (const Block &block : memory().ledger.in_graph_pool(device_, graph_pool_)) {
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
  const c10::DeviceIndex device_;
  const ebbpool_graph_pool graph_pool_;
  const std::vector<Block> live_;
};

}  // namespace ebbpool_torch

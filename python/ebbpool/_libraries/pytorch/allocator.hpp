// PyTorch's interface to an allocator. Each call is passed on, or refused with what to do instead.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "backend_name.hpp"
#include "checkpoint.hpp"
#include "compat.hpp"
#include "ipc.hpp"
#include "memory.hpp"
#include "sharing.hpp"

namespace ebbpool_torch {

class Allocator final : public compat::Allocator {
  using Index = c10::DeviceIndex;
  using PoolId = c10::MempoolId_t;

 public:
  explicit Allocator(caching::CUDAAllocator &replaced) : replaced_(replaced) {}

  [[gnu::noinline]] std::string name() override { return backend_name(__builtin_return_address(0), replaced_); }
  void init(int device_count) override { memory().start(device_count); }
  bool initialized() override { return memory().device_count() > 0; }

  // Blocks.

  c10::DataPtr allocate(size_t size) override {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    return owning(memory().allocate(size, stream), stream.device_index());
  }

  void *raw_alloc(size_t size) override { return memory().allocate(size, c10::cuda::getCurrentCUDAStream()); }

  void *raw_alloc_with_stream(size_t size, cudaStream_t handle) override {
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream();
    if (handle == current.stream()) return memory().allocate(size, current);
    return memory().allocate(size, c10::cuda::getStreamFromExternal(handle, current.device_index()));
  }

  void raw_delete(void *pointer) override { memory().free(pointer); }
  c10::DeleterFnPtr raw_deleter() const override { return delete_block; }

  using caching::CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr &data, c10::cuda::CUDAStream stream) override {
    memory().ledger.record(data.get(), stream);
  }

  void *getBaseAllocation(void *pointer, size_t *size) override {
    const Block block = memory().ledger.find(pointer);
    if (size) *size = block.size();
    return pointer;
  }

  void copy_data(void *to, const void *from, size_t size) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, size, cudaMemcpyDeviceToDevice));
  }

  // What is held.

  void emptyCache(PoolId id) override {
    if (id == PoolId{0, 0}) return memory().trim();
    // This is the destructor of a MemPool.
    without_throwing([] { memory().trim(); });
  }

  void cacheInfo(Index device, size_t *largest) override { *largest = memory().device(device).pool.room(); }
  double getMemoryFraction(Index device) override { return memory().device(device).pool.fraction(); }
  void setMemoryFraction(double fraction, Index index) override { memory().device(index).pool.set_fraction(fraction); }
  bool isEnabled() const override { return true; }

  void enable(bool caching) override {
    TORCH_CHECK(caching, "ebbpool cannot stop pooling: call torch.cuda.empty_cache(), or run without ebbpool");
  }

  // Reports.

  caching::DeviceStats getDeviceStats(Index device) override { return memory().device(device).reports.stats(); }
  void resetAccumulatedStats(Index device) override { memory().device(device).reports.reset_sums(); }
  void resetPeakStats(Index device) override { memory().device(device).reports.reset_peaks(); }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    memory().observe_failures(std::move(observer));
  }

  // mode="reduce-overhead" takes one when garbage lies in its pool, and goes on if a collection removes that.
  caching::SnapshotInfo snapshot(PoolId wanted, bool) override {
    caching::SnapshotInfo info{};
    info.device_traces.resize(memory().device_count());
    for (const Block &block : memory().ledger.all()) {
      GraphPools &pools = memory().device(block.device()).graph_pools;
      const PoolId owner = block.graph_pool ? pools.id_of(block.graph_pool) : PoolId{0, 0};
      if (wanted == PoolId{0, 0} || wanted == owner) info.segments.push_back(as_segment(block, owner));
    }
    return info;
  }

  bool isHistoryEnabled() override { return false; }

  void recordHistory(bool enabled, caching::CreateContextFn, size_t, caching::RecordContext, bool,
                     const std::vector<std::string> &) override {
    TORCH_CHECK(!enabled, "ebbpool keeps no history for memory snapshots: `ebbpool run --log FILE` records every ",
                "allocation, and torch.profiler with profile_memory=True shows where they come from");
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker) override {
    TORCH_CHECK(false, "ebbpool has no segments to track or to register with NCCL: ",
                "unset TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK and register no MemPool, or run without ebbpool");
  }

  // Graphs and private pools.

  void beginAllocateToPool(Index device, PoolId id, std::function<bool(cudaStream_t)> filter) override {
    Device &on = memory().device(device);
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    on.streams.attach(current);
    on.graph_pools.begin(id, std::move(filter), current);
  }

  void endAllocateToPool(Index device, PoolId id) override { memory().device(device).graph_pools.end(id); }

  void createOrIncrefPool(Index device, PoolId id, std::shared_ptr<caching::CUDAAllocator> custom) override {
    TORCH_CHECK(!custom, "ebbpool cannot back a MemPool with another allocator: use torch.cuda.MemPool() with none, ",
                "wrap that allocator's memory with torch.from_dlpack, or run without ebbpool");
    memory().device(device).graph_pools.retain(id);
  }

  void releasePool(Index device, PoolId id) override {
    if (!Memory::is_abandoned()) without_throwing([&] { memory().device(device).graph_pools.release(id); });
  }

  int getPoolUseCount(Index device, PoolId id) override { return memory().device(device).graph_pools.uses(id); }

  void setUseOnOOM(Index, PoolId, bool lends) override {
    if (lends) TORCH_WARN("ebbpool ignores use_on_oom: delete the MemPool to let other tensors have its memory");
  }

  void setNoSplit(Index, PoolId) override { TORCH_WARN("ebbpool ignores no_split, as it has no segments to split"); }

  bool checkPoolLiveAllocations(Index device, PoolId id, const std::unordered_set<void *> &expected) override {
    const auto live = memory().ledger.in_graph_pool(device, memory().device(device).graph_pools.get(id));
    const auto is_expected = [&](const Block &block) { return expected.count(block.pointer()) > 0; };
    return live.size() == expected.size() && std::all_of(live.begin(), live.end(), is_expected);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(Index device, PoolId id) override {
    return std::make_shared<Checkpoint>(device, id);
  }

  caching::CheckpointDelta setCheckpointPoolState(Index, std::shared_ptr<caching::AllocatorState> state) override {
    const auto *checkpoint = dynamic_cast<const Checkpoint *>(state.get());
    TORCH_CHECK(checkpoint, "the checkpoint was not taken from ebbpool");
    return checkpoint->restore();
  }

  // Other devices and processes.

  void enablePeerAccess(Index user, Index owner) override { share_with_device(memory().device(owner).pool, user); }

  cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size, cudaStream_t stream,
                          bool are_peers) override {
    if (are_peers || to_device == from_device) return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  caching::ShareableHandle shareIpcHandle(void *pointer) override {
    return share_with_process(memory().device(memory().ledger.find(pointer).device()).pool, pointer);
  }

  // Opening another process's memory takes none from the pool, and the native allocator knows every kind of handle.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (is_from_pool(handle)) return import_from_pool(handle);
    if (replaced_.name() != "native") return open_from_process(handle);
    std::call_once(replaced_started_, [this] { replaced_.init(memory().device_count()); });
    return replaced_.getIpcDevPtr(std::move(handle));
  }

 private:
  caching::CUDAAllocator &replaced_;
  std::once_flag replaced_started_;
};

}  // namespace ebbpool_torch

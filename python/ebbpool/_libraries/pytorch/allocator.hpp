// PyTorch's interface to an allocator. Each call is passed on.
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

class Allocator : public compat::Allocator {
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
    CustomPool *const custom = block.source.custom;
    const Range whole = custom ? custom->segment_of(block) : range_of(block.address(), block.size());
    if (size) *size = whole.size;
    return reinterpret_cast<void *>(whole.address);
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
  bool isEnabled() const override { return memory().is_caching(); }
  void enable(bool caching) override { memory().set_caching(caching); }

  // Reports.

  caching::DeviceStats getDeviceStats(Index device) override { return memory().device(device).reports.stats(); }
  void resetAccumulatedStats(Index device) override { memory().device(device).reports.reset_sums(); }
  void resetPeakStats(Index device) override { memory().device(device).reports.reset_peaks(); }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    memory().observe_failures(std::move(observer));
  }

  // Snapshots.

  // A caller that might register the segments is shown only those that stay as they are.
  [[gnu::cold]] caching::SnapshotInfo snapshot_for(const void *caller, PoolId wanted, bool with_traces) override {
    // The native allocator has no segments, and knows the options.
    caching::SnapshotInfo info = replaced_.name() == "native" ? replaced_.snapshot() : caching::SnapshotInfo{};
    info.device_traces.resize(memory().device_count());
    const bool shows_all = only_shows_snapshots(caller);
    for (Segments *device : all_segments()) {
      shows_all ? memory().history.describe(*device, with_traces, info) : device->add_custom(info.segments);
    }
    const auto is_another = [&](const auto &segment) { return segment.owner_private_pool_id != wanted; };
    if (wanted != PoolId{0, 0}) std::erase_if(info.segments, is_another);
    return info;
  }

  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    memory().trackers.attach(std::move(tracker));
  }

  bool isHistoryEnabled() override { return memory().history.is_on(); }

  void recordHistory(bool enabled, caching::CreateContextFn recorder, size_t entries, caching::RecordContext level,
                     bool clears, const std::vector<std::string> &skipped) override {
    TORCH_CHECK(!enabled || initialized(), "CUDA has not been started: call torch.cuda.init() first");
    const History::Settings settings{enabled, recorder, entries, level, History::actions_named(skipped)};
    memory().history.configure(settings, clears, all_segments());
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &metadata) override {
    if (isHistoryEnabled()) memory().history.annotate(metadata);
  }

  void annotate(const void *pointer, caching::TraceEntry::Action action, const std::string &metadata) override {
    memory().history.annotate(memory().ledger.find(const_cast<void *>(pointer)), action, metadata);
  }

  void pushCompileContext(std::string &context) override { History::compile_contexts.push_back(context); }

  void popCompileContext() override {
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  void setUserMetadata(const std::string &metadata) override { History::user_metadata = metadata; }
  std::string getUserMetadata() override { return History::user_metadata; }
  History::Context getContextForPointer(const void *pointer) override { return memory().history.context_of(pointer); }

  // Graphs and private pools.

  void beginAllocateToPool(Index device, PoolId id, std::function<bool(cudaStream_t)> filter) override {
    Device &on = memory().device(device);
    const c10::cuda::CUDAStream current = c10::cuda::getCurrentCUDAStream(device);
    on.streams.attach(current);
    on.private_pools.begin(id, std::move(filter), current);
  }

  void endAllocateToPool(Index device, PoolId id) override { memory().device(device).private_pools.end(id); }

  void createOrIncrefPool(Index device, PoolId id, std::shared_ptr<caching::CUDAAllocator> custom) override {
    memory().device(device).private_pools.retain(id, std::move(custom));
  }

  void releasePool(Index device, PoolId id) override {
    if (!Memory::is_abandoned()) without_throwing([&] { memory().device(device).private_pools.release(id); });
  }

  int getPoolUseCount(Index device, PoolId id) override { return memory().device(device).private_pools.uses(id); }

  // A MemPool's destructor calls it too.
  void setUseOnOOM(Index device, PoolId id, bool lends) override {
    if (!Memory::is_abandoned()) without_throwing([&] { memory().device(device).private_pools.set_lends(id, lends); });
  }

  // Only another allocator's segments can be told apart.
  void setNoSplit(Index device, PoolId id) override {
    if (CustomPool *const custom = memory().device(device).private_pools.get(id).custom) custom->never_split();
  }

  bool checkPoolLiveAllocations(Index device, PoolId id, const std::unordered_set<void *> &expected) override {
    const auto live = memory().ledger.on_device(device, memory().device(device).private_pools.get(id));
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
    const Block block = memory().ledger.find(pointer);
    return share_with_process(memory().device(block.device()).pool, block);
  }

  // Opening another process's memory takes none from the pool, and the native allocator knows every kind of handle.
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (is_from_pool(handle)) return import_from_pool(handle);
    if (replaced_.name() != "native") return open_from_process(handle);
    std::call_once(replaced_started_, [this] { replaced_.init(memory().device_count()); });
    return replaced_.getIpcDevPtr(std::move(handle));
  }

 private:
  static std::vector<Segments *> all_segments() {
    std::vector<Segments *> all;
    for (int index = 0; index < memory().device_count(); ++index) all.push_back(&memory().device(index).segments);
    return all;
  }

  caching::CUDAAllocator &replaced_;
  std::once_flag replaced_started_;
};

}  // namespace ebbpool_torch

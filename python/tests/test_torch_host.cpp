// The allocator on PyTorch's real libraries and the host backend, with the few calls to the CUDA runtime answered here.
// scripts/test-torch builds it, with `ebbpool_pool_describe` wrapped so that the host passes for a GPU, and
// the frees and imports so that they can be watched or made to fail.

#include <c10/util/ScopeExit.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <functional>
#include <set>
#include <thread>

#include "install.cpp"

#define EXPECT(condition) TORCH_CHECK(condition, "line ", __LINE__, ": " #condition)

// libtorch_cuda would call this as it loads.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*has)(DeviceIndex));
}

namespace caching = c10::cuda::CUDACachingAllocator;

caching::SnapshotInfo test_memory_snapshot_pickled(c10::MempoolId_t id);

namespace {

constexpr size_t MIB = 1 << 20;
constexpr c10::MempoolId_t PRIVATE{0, 1};

bool passes_for_gpu = false, is_capturing = false, has_faulted = false;
const ebbpool_pool *pool = nullptr;
// The other streams that the last free named.
std::set<ebbpool_stream> awaited;
c10::DataPtr sent_away;

// As the callback with which PyTorch frees the tensors that other processes are done with.
struct CollectSent : c10::FreeMemoryCallback {
  bool Execute() override { return sent_away.clear(), true; }
};

c10::DataPtr allocate(size_t size) { return c10::GetAllocator(c10::kCUDA)->allocate(size); }

// With the newest release's methods.
ebbpool_torch::Allocator &ours() { return dynamic_cast<ebbpool_torch::Allocator &>(*caching::get()); }

caching::SnapshotInfo snapshot(c10::MempoolId_t id = {0, 0}) { return test_memory_snapshot_pickled(id); }

c10::CachingAllocator::Stat allocated() { return caching::getDeviceStats(0).allocated_bytes[0]; }

c10::CachingAllocator::Stat reserved() { return caching::getDeviceStats(0).reserved_bytes[0]; }

template <class Error = c10::Error>
bool fails_with(const char *words, const std::function<void()> &action) {
  try {
    action();
  } catch (const Error &error) {
    return std::strstr(error.what_without_backtrace(), words) != nullptr;
  }
  return false;
}

// Whether a tensor that only a collector frees makes room for another. The collector also allocates.
bool collects() {
  c10::DataPtr garbage = allocate(160 * MIB);
  const auto collect = [](ebbpool_collection, void *dead) {
    static_cast<c10::DataPtr *>(dead)->clear();
    allocate(100);
  };
  ebbpool_hook hook = 0;
  EXPECT(ebbpool_on_collect(pool, collect, nullptr, &garbage, &hook) == EBBPOOL_OK);
  const bool failed = fails_with("out of memory", [] { allocate(160 * MIB); });
  ebbpool_remove_hook(pool, hook);
  return !failed;
}

void it_installs_once_and_takes_no_pool_until_it_must() {
  EXPECT(!ebbpool_torch_install() && caching::name() == "ebbpool");
  EXPECT(c10::GetAllocator(c10::kCUDA) == caching::get() && c10::getDeviceAllocator(c10::kCUDA) == caching::get());
  caching::init(1);
  EXPECT(std::strstr(ebbpool_torch_install(), "top of the program"));
  caching::emptyCache();
  EXPECT(!allocate(0) && reserved().peak == 0 && !pool);
  EXPECT(fails_with("EBBPOOL_BACKEND", [] { allocate(1); }));
  passes_for_gpu = true;
}

void figures_are_exact() {
  c10::DataPtr small = allocate(1001), large = allocate(100 * MIB);
  EXPECT(allocated().current == 100 * MIB + 1024);
  EXPECT(caching::getDeviceStats(0).requested_bytes[0].current == 100 * MIB + 1001);
  std::thread([&] { large.clear(); }).join();
  caching::emptyCache();
  EXPECT(allocated().current == 1024 && allocated().peak == 100 * MIB + 1024);
  EXPECT(reserved().current < int64_t{100 * MIB} && reserved().peak > int64_t{100 * MIB});
  EXPECT(reserved().allocated - reserved().freed == reserved().current);
  caching::resetPeakStats(0);
  caching::resetAccumulatedStats(0);
  EXPECT(allocated().peak == 1024 && allocated().freed == 0);
  EXPECT(reserved().peak == reserved().current && reserved().allocated == 0);
}

void blocks_are_aligned_to_512_beside_others_that_are_not() {
  std::vector<c10::DataPtr> blocks;
  std::vector<void *> others(40);
  for (void *&other : others) {
    const size_t size = 1 + blocks.size() * blocks.size() * 997;
    EXPECT(ebbpool_allocate(pool, size, nullptr, &other) == EBBPOOL_OK);
    EXPECT(reinterpret_cast<uintptr_t>(blocks.emplace_back(allocate(size)).get()) % 512 == 0);
  }
  for (void *other : others) EXPECT(ebbpool_free(pool, other) == EBBPOOL_OK);
}

// Transformers takes reserved less allocated to be free.
void what_is_reserved_leaves_out_the_live_bytes_of_others() {
  caching::emptyCache();
  caching::resetAccumulatedStats(0);
  const c10::DataPtr own = allocate(20 * MIB);
  void *other = nullptr;
  EXPECT(ebbpool_allocate(pool, 160 * MIB, nullptr, &other) == EBBPOOL_OK);
  EXPECT(reserved().current >= allocated().current && reserved().current < int64_t{96 * MIB});
  EXPECT(reserved().freed >= 0 && reserved().allocated >= allocated().current);
  EXPECT(ebbpool_free(pool, other) == EBBPOOL_OK);
}

void running_out_is_pytorchs_error_and_comes_after_collecting() {
  EXPECT(collects());
  EXPECT(fails_with<c10::OutOfMemoryError>("CUDA out of memory.", [] { allocate(300 * MIB); }));
  EXPECT(fails_with<c10::OutOfMemoryError>("CUDA out of memory.", [] { allocate(size_t{1} << 60); }));
  EXPECT(caching::getDeviceStats(0).num_ooms == 2);
}

void a_fraction_limits_pytorch_alone_and_within_the_pools_limit() {
  size_t room = 0;
  caching::setMemoryFraction(0, 0);
  EXPECT(fails_with("out of memory", [] { allocate(100 * MIB); }));
  caching::cacheInfo(0, &room);
  void *other = nullptr;
  EXPECT(room == 0 && ebbpool_allocate(pool, 100 * MIB, nullptr, &other) == EBBPOOL_OK);
  EXPECT(ebbpool_free(pool, other) == EBBPOOL_OK);
  caching::setMemoryFraction(1, 0);
  const c10::DataPtr block = allocate(100 * MIB);
  caching::cacheInfo(0, &room);
  EXPECT(room == 156 * MIB);
}

void blocks_of_every_kind_of_stream_are_freed() {
  const auto external = c10::cuda::getStreamFromExternal(reinterpret_cast<cudaStream_t>(0x7000'0000), 0);
  const auto streams = {c10::cuda::getDefaultCUDAStream(), c10::cuda::getStreamFromPool(true), external};
  EXPECT(std::count_if(streams.begin(), streams.end(), ebbpool_torch::is_external) == 1);
  for (const auto owner : streams) {
    const c10::cuda::CUDAStreamGuard guard(owner);
    for (const auto user : streams) caching::recordStream(allocate(200 * MIB), user);
  }
  caching::beginAllocateToPool(0, {0, 6}, [](cudaStream_t) { return true; });
  caching::raw_delete(caching::raw_alloc_with_stream(1, external.stream()));
  caching::endAllocateToPool(0, {0, 6});
  caching::releasePool(0, {0, 6});
}

// FSDP allocates gradients on a side stream, and reads and frees them on the default one with no `record_stream`.
void a_free_also_waits_for_the_stream_that_is_current_then() {
  using Stream = c10::cuda::CUDAStream;
  const auto awaits = [](Stream owner, Stream current) {
    c10::cuda::CUDAStreamGuard guard(owner);
    c10::DataPtr block = allocate(MIB);
    guard.reset_stream(current);
    awaited.clear();
    block.clear();
    return awaited;
  };
  const Stream usual = c10::cuda::getDefaultCUDAStream(), side = c10::cuda::getStreamFromPool();
  const auto only = [](Stream stream) { return std::set<ebbpool_stream>{stream.stream()}; };
  EXPECT(awaits(side, usual) == only(usual) && awaits(usual, side) == only(side));
  EXPECT(awaits(side, side).empty() && awaits(usual, usual).empty());

  // A graph pool has to place its blocks as PyTorch's own would.
  caching::beginAllocateToPool(0, {0, 2}, [](cudaStream_t) { return true; });
  EXPECT(awaits(side, usual).empty());
  caching::endAllocateToPool(0, {0, 2});

  // A route that takes none of this thread's allocations.
  std::thread([] {
    const auto self = std::this_thread::get_id();
    caching::beginAllocateToPool(0, {0, 2}, [self](cudaStream_t) { return std::this_thread::get_id() == self; });
  }).join();
  EXPECT(awaits(side, usual) == only(usual));
  caching::endAllocateToPool(0, {0, 2});
  for (int use = 0; use < 2; ++use) caching::releasePool(0, {0, 2});
}

// Thrust and cuDNN's workspaces call it from destructors, as the fault's own exception unwinds.
void a_raw_free_after_a_fault_on_the_device_does_not_throw() {
  void *const block = caching::raw_alloc(1000);
  const int terminal = dup(STDERR_FILENO), said = memfd_create("said", 0);
  dup2(said, STDERR_FILENO);
  has_faulted = true;
  const bool threw = fails_with("", [&] { caching::raw_delete(block); });
  has_faulted = false;
  dup2(terminal, STDERR_FILENO);
  EXPECT(!threw && lseek(said, 0, SEEK_END) > 0);
  EXPECT(fails_with("already freed", [&] { caching::raw_delete(block); }));
  EXPECT(ebbpool_client_free(pool, ebbpool_torch::memory().device(0).pool.client(), block, nullptr, 0) == EBBPOOL_OK);
}

void tensors_that_other_processes_have_dropped_make_room() {
  c10::FreeCudaMemoryCallbacksRegistry()->Register("sent", [] { return std::make_unique<CollectSent>(); });
  sent_away = allocate(160 * MIB);
  EXPECT(allocate(160 * MIB));
}

void a_checkpoint_brings_back_its_blocks() {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  caching::createOrIncrefPool(0, PRIVATE);
  caching::beginAllocateToPool(0, PRIVATE, [](cudaStream_t) { return true; });
  void *const kept = caching::raw_alloc(3000);
  const auto checkpoint = caching::getCheckpointState(0, PRIVATE);
  caching::raw_delete(kept);
  void *const later = caching::raw_alloc(9000);
  caching::endAllocateToPool(0, PRIVATE);
  caching::releasePool(0, PRIVATE);
  const c10::DataPtr outside = allocate(1);
  EXPECT(caching::checkPoolLiveAllocations(0, PRIVATE, {later}) && caching::getPoolUseCount(0, PRIVATE) == 1);

  caching::emptyCache();
  const auto delta = caching::setCheckpointPoolState(0, checkpoint);
  EXPECT(delta.ptrs_freed == std::vector{later} && delta.dataptrs_allocd.at(0).get() == kept);
  EXPECT(delta.dataptrs_allocd[0].get_deleter() == caching::get()->raw_deleter());
  EXPECT(allocated().current == 3072 + 512 && snapshot(PRIVATE).segments.at(0).allocated_size == 3072);
  EXPECT(caching::checkPoolLiveAllocations(0, PRIVATE, {kept}) && !caching::checkPoolLiveAllocations(0, PRIVATE, {}));
  caching::releasePool(0, PRIVATE);
  EXPECT(fails_with("released", [] { caching::getPoolUseCount(0, PRIVATE); }));
}

void a_capture_is_announced_until_it_ends_or_fails() {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  for (const bool fails : {false, true}) {
    caching::beginAllocateToPool(0, PRIVATE, [](cudaStream_t) { return false; });
    is_capturing = true;
    EXPECT(!collects());
    is_capturing = false;
    if (!fails) caching::endAllocateToPool(0, PRIVATE);
    EXPECT(collects());
  }
}

void a_graphs_destructor_may_end_a_failed_capture_late() {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  caching::beginAllocateToPool(0, {0, 4}, [](cudaStream_t) { return false; });
  EXPECT(collects());
  caching::endAllocateToPool(0, {0, 4});
  caching::releasePool(0, {0, 4});
}

// The calls of torch.cond in a capture. The last filter accepts the current stream, as that of a MemPool does.
void a_capture_stays_announced_across_a_conditional_node() {
  const c10::cuda::CUDAStream outer = c10::cuda::getStreamFromPool(), body = c10::cuda::getStreamFromPool();
  const c10::cuda::CUDAStreamGuard guard(outer);
  constexpr c10::MempoolId_t GRAPH{5, 0};
  const auto route = [&](cudaStream_t only) {
    caching::beginAllocateToPool(0, GRAPH, [only](cudaStream_t stream) { return is_capturing && stream == only; });
  };
  const auto is_routed = [&](c10::cuda::CUDAStream stream) {
    const c10::cuda::CUDAStreamGuard current(stream);
    const c10::DataPtr block = allocate(1);
    return caching::checkPoolLiveAllocations(0, GRAPH, {block.get()});
  };
  const auto is_announced = [] { return ebbpool_compact(pool, false, nullptr, 0) != EBBPOOL_OK; };
  route(outer);
  is_capturing = true;
  for (const auto &[next, other] : {std::pair{body, outer}, std::pair{outer, body}}) {
    caching::endAllocateToPool(0, GRAPH);
    EXPECT(is_announced());
    route(next);
    EXPECT(is_announced() && is_routed(next) && !is_routed(other));
  }
  is_capturing = false;
  caching::endAllocateToPool(0, GRAPH);
  EXPECT(!is_announced());
  is_capturing = true;
  EXPECT(!is_routed(outer));
  is_capturing = false;
}

// A template, so that a release with no such method can leave the test out.
template <class Allocator = caching::CUDAAllocator>
void the_driver_is_asked_about_a_capture_only_while_pytorch_has_one() {
  Allocator &allocator = *caching::get();
  if constexpr (requires { allocator.isCaptureContext(0); }) {
    is_capturing = true;
    EXPECT(!allocator.isCaptureContext(0));
    allocator.markCaptureBegin(0);
    allocator.markCaptureBegin(0);
    allocator.markCaptureEnd(0);
    EXPECT(allocator.isCaptureContext(0));
    is_capturing = false;
    EXPECT(!allocator.isCaptureContext(0));
    allocator.markCaptureEnd(0);
  }
}

void none_of_pytorchs_own_streams_passes_for_an_external_one() {
  std::set<c10::StreamId> ids;
  for (int priority = 0; priority < c10::cuda::max_compile_time_stream_priorities; ++priority) {
    for (int turn = 0; turn < 100; ++turn) {
      const c10::cuda::CUDAStream stream = c10::cuda::getStreamFromPool(-priority);
      EXPECT(!ebbpool_torch::is_external(stream));
      ids.insert(stream.id());
    }
  }
  EXPECT(ids.size() == 4 * 32);
}

void refusals_name_the_alternative() {
  EXPECT(fails_with("EBBPOOL_LEGACY_IPC=1", [] { caching::shareIpcHandle(allocate(1).get()); }));
}

void a_forked_child_drops_its_tensors() {
  c10::DataPtr inherited = allocate(MIB);
  if (fork() == 0) {
    inherited.clear();
    _exit(fails_with("spawn", [] { allocate(1); }) ? 0 : 1);
  }
  int status = -1;
  EXPECT(wait(&status) > 0 && status == 0);
}

}  // namespace

extern "C" {

ebbpool_status __real_ebbpool_pool_describe(const ebbpool_pool *, ebbpool_pool_info *, size_t);

ebbpool_status __wrap_ebbpool_pool_describe(const ebbpool_pool *described, ebbpool_pool_info *out, size_t size) {
  const ebbpool_status status = __real_ebbpool_pool_describe(described, out, size);
  out->on_gpu = passes_for_gpu;
  return status;
}

ebbpool_status __real_ebbpool_client_free(const ebbpool_pool *, ebbpool_client, void *, const ebbpool_stream *, size_t);

ebbpool_status __wrap_ebbpool_client_free(const ebbpool_pool *owner, ebbpool_client client, void *pointer,
                                          const ebbpool_stream *streams, size_t count) {
  awaited = {streams, streams + count};
  return has_faulted ? EBBPOOL_DRIVER_ERROR : __real_ebbpool_client_free(owner, client, pointer, streams, count);
}

ebbpool_status __real_ebbpool_client_free_block(const ebbpool_pool *owner, ebbpool_client client, ebbpool_block *block,
                                                ebbpool_blocking blocking);

ebbpool_status __wrap_ebbpool_client_free_block(const ebbpool_pool *owner, ebbpool_client client, ebbpool_block *block,
                                                ebbpool_blocking blocking) {
  return has_faulted ? EBBPOOL_DRIVER_ERROR : __real_ebbpool_client_free_block(owner, client, block, blocking);
}

void ebbpool_python_adopt(const ebbpool_pool *adopted) { pool = adopted; }

cudaError_t cudaGetDeviceCount(int *count) { return *count = 1, cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { return *device = 0, cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = 1024 * MIB, cudaSuccess; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { return *least = 0, *most = -5, cudaSuccess; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
  static uintptr_t last = 0x1000'0000;
  return *stream = reinterpret_cast<cudaStream_t>(last += 64), cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
  return *status = is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, cudaSuccess;
}

}  // extern "C"

#include "test_torch_ipc.hpp"
#include "test_torch_options.hpp"
#include "test_torch_snapshots.hpp"
// It uses the helpers of the one before.
#include "test_torch_private_pools.hpp"

int main(int count, char **arguments) {
  setenv("EBBPOOL_BACKEND", "host", 1);
  setenv("EBBPOOL_LIMIT", "256MiB", 1);
  setenv("EBBPOOL_PRESSURE", "100%", 1);
  c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
  if (count > 1) return options::CASES[std::stoi(arguments[1])].test(), 0;
  options::test_all();
  for (const auto test : {
           it_installs_once_and_takes_no_pool_until_it_must,
           figures_are_exact,
           snapshots::events_have_the_stacks_that_were_asked_for,
           snapshots::a_block_keeps_its_stack_when_recording_stops_and_its_successor_has_none,
           snapshots::only_the_last_events_are_kept_and_some_may_be_skipped,
           snapshots::an_observer_finds_the_failure_in_its_snapshot,
           snapshots::a_trim_ends_the_history_with_what_it_unmapped,
           snapshots::events_carry_the_marks_of_their_thread<>,
           snapshots::segments_and_their_history_stay_true_as_pages_move,
           snapshots::threads_leave_one_consistent_history,
           private_pools::segments_have_pytorchs_sizes_and_go_with_their_pool_and_tensors,
           private_pools::whole_segments_are_reused_oldest_first,
           private_pools::the_limit_counts_them_and_the_pool_makes_room,
           private_pools::a_pool_that_is_gone_makes_room,
           private_pools::a_recorded_block_is_active_until_its_streams_are_done,
           private_pools::a_capture_neither_reuses_a_recorded_block_nor_loses_a_checkpoint,
           private_pools::nccl_sees_only_segments_that_stay,
           private_pools::a_pool_lends_its_free_memory_if_it_is_asked_to,
           private_pools::a_plain_pool_trades_idle_memory_for_a_longer_block,
           private_pools::a_failed_capture_keeps_no_memory_whether_or_not_pytorch_releases_it,
           private_pools::with_caching_off_each_block_is_the_drivers,
           blocks_are_aligned_to_512_beside_others_that_are_not,
           what_is_reserved_leaves_out_the_live_bytes_of_others,
           running_out_is_pytorchs_error_and_comes_after_collecting,
           a_fraction_limits_pytorch_alone_and_within_the_pools_limit,
           blocks_of_every_kind_of_stream_are_freed,
           a_free_also_waits_for_the_stream_that_is_current_then,
           a_raw_free_after_a_fault_on_the_device_does_not_throw,
           tensors_that_other_processes_have_dropped_make_room,
           ipc::a_block_lasts_until_its_storage_and_its_imports_are_gone,
           ipc::a_late_free_still_waits_for_the_stream_that_was_current_at_the_storages_end,
           ipc::a_checkpoint_frees_no_block_that_an_importer_has,
           ipc::an_import_gives_up_the_gil_and_takes_it_back_even_if_it_fails,
           ipc::other_memory_is_left_to_pytorch,
           a_checkpoint_brings_back_its_blocks,
           a_capture_is_announced_until_it_ends_or_fails,
           a_graphs_destructor_may_end_a_failed_capture_late,
           a_capture_stays_announced_across_a_conditional_node,
           the_driver_is_asked_about_a_capture_only_while_pytorch_has_one<>,
           none_of_pytorchs_own_streams_passes_for_an_external_one,
           refusals_name_the_alternative,
           a_forked_child_drops_its_tensors,
       }) {
    test();
    EXPECT(allocated().current == 0);
  }
}

// The part of test_torch_host.cpp that tests MemPools, with and without their own allocator, and turning caching off.

namespace private_pools {

using Entry = caching::TraceEntry;

constexpr c10::MempoolId_t POOL{0, 30};

// The size of each segment of `Own` or `cudaMalloc`.
std::map<void *, size_t> outside;
bool are_events_done = true;

void *next_address(size_t size) {
  static uintptr_t next = 0x4000'0000'0000;
  // Downwards, and side by side.
  void *const pointer = reinterpret_cast<void *>(next -= (size + 511) / 512 * 512);
  return outside[pointer] = size, pointer;
}

struct Own : ebbpool_torch::Allocator {
  Own() : Allocator(*caching::get()) {}

  void *raw_alloc(size_t size) override { return has_room() ? next_address(size) : nullptr; }
  void raw_delete(void *pointer) override { EXPECT(outside.erase(pointer) == 1); }

  std::function<bool()> has_room = [] { return true; };
};

// As `torch.cuda.MemPool`.
struct MemPool {
  explicit MemPool(std::shared_ptr<Own> own) { ours().createOrIncrefPool(0, POOL, own); }

  ~MemPool() {
    ours().setUseOnOOM(0, POOL, false);
    caching::releasePool(0, POOL);
    caching::emptyCache(POOL);
  }

  c10::DataPtr allocate(size_t size) const {
    caching::beginAllocateToPool(0, POOL, [](cudaStream_t) { return true; });
    const auto end = c10::make_scope_exit([] { caching::endAllocateToPool(0, POOL), caching::releasePool(0, POOL); });
    return ::allocate(size);
  }
};

// Older releases have no such figure.
void expect_reserved_in_pool(const auto &stats, int64_t bytes) {
  if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
    EXPECT(stats.reserved_bytes_by_private_pools.at(POOL)[0].current == bytes);
  }
}

void segments_have_pytorchs_sizes_and_go_with_their_pool_and_tensors() {
  caching::emptyCache();
  c10::DataPtr survivor;
  {
    const MemPool pool(std::make_shared<Own>());
    survivor = pool.allocate(100);
    std::array blocks{pool.allocate(MIB), pool.allocate(2 * MIB), pool.allocate(3 * MIB), pool.allocate(21 * MIB)};
    std::multiset<size_t> sizes;
    for (const auto &segment : caching::snapshot(POOL).segments) sizes.insert(segment.total_size / MIB);
    EXPECT((sizes == std::multiset<size_t>{2, 20, 22}) && outside.size() == 3 && reserved().current == 44 * MIB);
    size_t size = 0;
    EXPECT(caching::getBaseAllocation(blocks[2].get(), &size) == blocks[1].get() && size == 20 * MIB);
    snapshots::expect_statistics_to_agree();
    expect_reserved_in_pool(caching::getDeviceStats(0), 44 * MIB);
    void *const start = blocks[1].get();
    blocks = {};
    caching::emptyCache();
    EXPECT(outside.size() == 3 && pool.allocate(20 * MIB).get() == start);
    const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
    EXPECT(pool.allocate(20 * MIB).get() != start);
  }
  EXPECT(outside.size() == 1);
  survivor.clear();
  caching::emptyCache();
  EXPECT(outside.empty() && reserved().current == 0);
}

// As symmetric memory asks. Each rank's addresses differ.
void whole_segments_are_reused_oldest_first() {
  const MemPool pool(std::make_shared<Own>());
  ours().setNoSplit(0, POOL);
  std::array blocks{pool.allocate(100), pool.allocate(100)};
  void *const oldest = blocks[0].get();
  EXPECT(outside.count(oldest) && outside.count(blocks[1].get()));
  blocks = {};
  EXPECT(pool.allocate(100).get() == oldest);
}

void the_limit_counts_them_and_the_pool_makes_room() {
  const auto own = std::make_shared<Own>();
  const MemPool pool(own);
  allocate(200 * MIB);
  c10::DataPtr block = pool.allocate(200 * MIB);
  EXPECT(reserved().current <= int64_t{256 * MIB} && allocated().current == 200 * MIB);
  EXPECT(fails_with<c10::OutOfMemoryError>("limit 256", [] { allocate(100 * MIB); }));
  EXPECT(fails_with<c10::OutOfMemoryError>("Tried to allocate 100.00 MiB", [&] { pool.allocate(100 * MIB); }));
  EXPECT(fails_with<c10::OutOfMemoryError>("1EB", [&] { pool.allocate(SIZE_MAX); }) && outside.size() == 1);

  // The device is full while the pool holds anything.
  allocate(MIB);
  const auto is_empty = [] { return ebbpool_torch::memory().device(0).pool.stats().held_bytes == 0; };
  own->has_room = [&] { return is_empty() ? true : throw std::runtime_error("ncclMemAlloc failed"); };
  const c10::DataPtr small = pool.allocate(1);
  own->has_room = [] { return false; };
  EXPECT(fails_with<c10::OutOfMemoryError>("own allocator", [&] { pool.allocate(MIB + 1); }));
  EXPECT(reserved().current == 202 * MIB);
}

void a_pool_that_is_gone_makes_room() {
  c10::DataPtr survivor = MemPool(std::make_shared<Own>()).allocate(200 * MIB);
  survivor.clear();
  EXPECT(outside.size() == 1 && allocate(200 * MIB) && outside.empty());
}

void a_recorded_block_is_active_until_its_streams_are_done() {
  const MemPool pool(std::make_shared<Own>());
  snapshots::record(caching::RecordContext::NEVER);
  c10::DataPtr block = pool.allocate(20 * MIB);
  void *const first = block.get();
  for (int stream = 0; stream < 2; ++stream) caching::recordStream(block, c10::cuda::getStreamFromPool());
  are_events_done = false;
  block.clear();
  block = pool.allocate(20 * MIB);
  EXPECT(block.get() != first && caching::getDeviceStats(0).active_bytes[0].current == 40 * MIB);
  EXPECT(snapshots::events().back().first == Entry::ALLOC && snapshots::events().size() == 3);
  snapshots::undo_all(snapshot());
  are_events_done = true;
  EXPECT(pool.allocate(20 * MIB).get() == first);
  EXPECT(caching::getDeviceStats(0).active_bytes[0].current == 20 * MIB);
  EXPECT(snapshots::events().at(3).first == Entry::FREE_COMPLETED);
  snapshots::undo_all(snapshot());
  snapshots::stop();
}

void a_capture_neither_reuses_a_recorded_block_nor_loses_a_checkpoint() {
  const MemPool pool(std::make_shared<Own>());
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  caching::beginAllocateToPool(0, POOL, [](cudaStream_t) { return is_capturing; });
  is_capturing = true;
  c10::DataPtr before = allocate(1000), kept = allocate(1000);
  void *const first = before.get(), *const second = kept.get();
  caching::recordStream(before, c10::cuda::getStreamFromPool());
  before.clear();
  EXPECT(allocate(1000).get() != first);
  is_capturing = false;
  caching::endAllocateToPool(0, POOL);
  const auto checkpoint = caching::getCheckpointState(0, POOL);
  kept.clear();
  EXPECT(caching::setCheckpointPoolState(0, checkpoint).dataptrs_allocd.at(0).get() == second);
  EXPECT(pool.allocate(MIB).get() == first && outside.size() == 1);
  caching::releasePool(0, POOL);
}

// A registration outlives a change of the memory at its address, so NCCL must hear of none of the pool's.
void nccl_sees_only_segments_that_stay() {
  static std::map<void *, size_t> registered;
  caching::attachAllocatorTraceTracker([](const Entry &entry) {
    void *const pointer = reinterpret_cast<void *>(entry.addr_);
    EXPECT(entry.mempool_ == POOL && outside.at(pointer) == entry.size_);
    entry.action_ == Entry::SEGMENT_ALLOC ? void(registered[pointer] = entry.size_) : void(registered.erase(pointer));
  });
  const c10::DataPtr ordinary = allocate(MIB);
  {
    const MemPool plain(nullptr);
    const c10::DataPtr block = plain.allocate(MIB);
    EXPECT(registered.empty() && caching::snapshot().segments.empty() && caching::snapshot(POOL).segments.empty());
  }
  {
    const MemPool pool(std::make_shared<Own>());
    pool.allocate(MIB);
    EXPECT(registered.size() == 1 && registered == outside && caching::snapshot().segments.size() == 1);
  }
  EXPECT(registered.empty());
}

void a_pool_lends_its_free_memory_if_it_is_asked_to() {
  for (const auto &own : {std::make_shared<Own>(), std::shared_ptr<Own>()}) {
    const MemPool pool(own);
    void *const pointer = pool.allocate(200 * MIB).get();
    EXPECT(fails_with("out of memory", [] { allocate(100 * MIB); }));
    ours().setUseOnOOM(0, POOL, true);
    EXPECT(allocate(100 * MIB).get() == pointer);
  }
}

void a_plain_pool_trades_idle_memory_for_a_longer_block() {
  const MemPool pool(nullptr);
  for (const size_t mib : {150, 190, 230}) EXPECT(pool.allocate(mib * MIB));
}

void a_failed_capture_keeps_no_memory_whether_or_not_pytorch_releases_it() {
  const c10::cuda::CUDAStreamGuard guard(c10::cuda::getStreamFromPool());
  for (const bool releases : {false, true}) {
    const c10::MempoolId_t graph{40 + releases, 0};
    caching::beginAllocateToPool(0, graph, [](cudaStream_t) { return is_capturing; });
    is_capturing = true;
    allocate(100 * MIB);
    is_capturing = false;
    caching::emptyCache();
    EXPECT(reserved().current == 0);
    if (releases) caching::endAllocateToPool(0, graph), caching::releasePool(0, graph);
  }
}

void with_caching_off_each_block_is_the_drivers() {
  c10::DataPtr before = allocate(1);
  caching::enable(false);
  c10::DataPtr first = allocate(1001), second = allocate(1001);
  EXPECT(!caching::isEnabled() && outside.at(first.get()) == 1001 && outside.at(second.get()) == 1001);
  EXPECT(fails_with<c10::OutOfMemoryError>("limit 256", [] { allocate(256 * MIB); }));
  first.clear(), before.clear();
  caching::enable(true);
  EXPECT(outside.size() == 1 && !outside.count(allocate(1001).get()));
  second.clear();
  EXPECT(outside.empty());
}

}  // namespace private_pools

extern "C" {

cudaError_t cudaMalloc(void **at, size_t size) { return *at = private_pools::next_address(size), cudaSuccess; }
cudaError_t cudaFree(void *at) { return private_pools::outside.erase(at) ? cudaSuccess : cudaErrorInvalidValue; }
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *) { return cudaSuccess; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned) { return *out = cudaEvent_t(new char), cudaSuccess; }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return delete reinterpret_cast<char *>(event), cudaSuccess; }
cudaError_t cudaEventRecord(cudaEvent_t, cudaStream_t) { return is_capturing ? cudaErrorCapturedEvent : cudaSuccess; }
cudaError_t cudaEventQuery(cudaEvent_t) { return private_pools::are_events_done ? cudaSuccess : cudaErrorNotReady; }
cudaError_t cudaEventSynchronize(cudaEvent_t) { return cudaSuccess; }

}  // extern "C"

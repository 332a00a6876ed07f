// Programs that know nothing of the pool. The first argument names one.
#include <sys/wait.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <random>
#include <thread>
#include <utility>
#include <vector>

#include "rig.hpp"

using Allocate = CUresult (*)(CUdeviceptr*, size_t, CUstream);
using Free = CUresult (*)(CUdeviceptr, CUstream);

// Runs `body` in a child, and says whether that ended well.
template <class Body>
static int status_of_child(Body body) {
  int status = -1;
  const pid_t child = fork();
  if (child == 0) body(), std::exit(0);
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

CASE(every_way_to_the_driver_is_served) {
  start();
  std::vector<std::pair<void*, void*>> ways{{(void*)cuMemAllocAsync, (void*)cuMemFreeAsync}};
  for (const char* name : {"libcuda.so.1", "libcuda.so"}) {
    void* const driver = dlopen(name, RTLD_NOW);
    CHECK(driver);
    ways.emplace_back(dlsym(driver, "cuMemAllocAsync"), dlsym(driver, "cuMemFreeAsync"));
    ways.emplace_back(dlsym(driver, "cuMemAllocAsync_ptsz"), dlsym(driver, "cuMemFreeAsync_ptsz"));
    // The earlier form has no last argument, and ignores it.
    for (const char* form : {"cuGetProcAddress", "cuGetProcAddress_v2"}) {
      for (const int flags : {0, 2}) {
        const auto look_up = reinterpret_cast<decltype(&cuGetProcAddress)>(dlsym(driver, form));
        auto& [allocate, free] = ways.emplace_back();
        OK(look_up("cuMemAllocAsync", &allocate, 11020, flags, nullptr));
        OK(look_up("cuMemFreeAsync", &free, 11020, flags, nullptr));
      }
    }
  }
  for (const auto& [allocate, free] : ways) {
    for (const CUstream stream : {CUstream{}, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD, new_stream()}) {
      CUdeviceptr block;
      OK(reinterpret_cast<Allocate>(allocate)(&block, 1000, stream));
      CHECK(pool_has(1024) && block % 512 == 0);
      OK(reinterpret_cast<Free>(free)(block, stream));
      CHECK(pool_has(0));
    }
  }
  CHECK(allocate(0, nullptr) == 0);
  OK(cuMemFreeAsync(0, nullptr));
  OK(cuMemFree(0));
  CUdeviceptr block;
  EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemAllocAsync(&block, size_t{1} << 50, nullptr));
}

CASE(streams_get_the_fast_path_and_may_end_at_any_time) {
  start();
  const CUstream last = new_stream();
  for (int round = 1; round <= 200; ++round) {
    const CUstream stream = new_stream();
    const CUdeviceptr kept = allocate(MIB, stream);
    OK(cuMemFreeAsync(allocate(8 * MIB, stream), stream));
    const uint64_t calls = pool_stats().driver_calls;
    for (int again = 0; again < 10; ++again) OK(cuMemFreeAsync(allocate(8 * MIB, stream), stream));
    CHECK(pool_stats().driver_calls == calls);
    fill(kept, MIB, round, stream);
    OK(cuStreamSynchronize(stream));
    OK(cuStreamDestroy(stream));
    CHECK(ends_are(kept, MIB, round, last));
    OK(round % 2 ? cuMemFreeAsync(kept, last) : cuMemFree(kept));
  }
  CHECK(pool_has(0) && pool_stats().peak_held_bytes <= 128 * MIB);
}

CASE(memory_goes_to_another_stream_only_after_its_work) {
  start();
  const CUstream slow = new_stream(), quick = new_stream();
  const CUdeviceptr first = allocate(64 * MIB, slow);
  delay(slow);
  fill(first, 64 * MIB, 1, slow);
  OK(cuMemFreeAsync(first, slow));
  OK(cuStreamDestroy(slow));
  const CUdeviceptr second = allocate(64 * MIB, quick);
  fill(second, 64 * MIB, 2, quick);
  OK(cuCtxSynchronize());
  CHECK(ends_are(second, 64 * MIB, 2, quick));
}

CASE(figures_trims_and_thresholds_are_true) {
  start();
  const CUstream stream = new_stream();
  const CUmemoryPool pool = default_pool(), other = new_pool(0);
  set(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
  CHECK(get(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) == UINT64_MAX && reserved(pool) == 0);
  const CUdeviceptr small = allocate(1000, stream), large = allocate(256 * MIB, stream);
  OK(cuMemFreeAsync(large, stream));
  OK(cuStreamSynchronize(stream));
  CHECK(used(pool) == 1000 && get(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH) == 256 * MIB + 1000);
  CHECK(reserved(pool) > 256 * MIB && (!is_on_pool() || reserved(pool) == pool_stats().held_bytes));

  OK(cuMemPoolTrimTo(pool, 0));
  CHECK(reserved(pool) <= 32 * MIB && get(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) > 256 * MIB);
  for (const auto high : {CU_MEMPOOL_ATTR_USED_MEM_HIGH, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH}) {
    set(pool, high, 0);
    CHECK(get(pool, high) <= 32 * MIB);
  }

  set(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 128 * MIB);
  OK(cuMemFreeAsync(allocate(512 * MIB, stream), stream));
  CHECK(reserved(pool) > 512 * MIB);
  OK(cuStreamSynchronize(stream));
  CHECK(reserved(pool) <= 160 * MIB && pool_stats().held_bytes <= 160 * MIB);

  // Its blocks outlive it, and count for no other.
  CUdeviceptr block;
  OK(cuMemAllocFromPoolAsync(&block, MIB, other, stream));
  CHECK(used(other) == MIB && used(pool) == 1000 && pool_has(MIB + 1024));
  OK(cuMemPoolDestroy(other));
  const CUmemoryPool next = new_pool(0);
  OK(cuMemFreeAsync(block, stream));
  OK(cuMemFreeAsync(small, stream));
  CHECK(used(next) == 0 && used(pool) == 0 && pool_has(0));
}

// CUDA.jl's calls, in its order. Dead arrays wait for a collector, which runs when a request fails.
CASE(cuda_jl_keeps_its_limit_and_climbs_its_ladder) {
  start();
  const size_t hard_limit = 512 * MIB, array = 96 * MIB;
  const CUmemoryPool pool = new_pool(hard_limit);
  OK(cuDeviceSetMemPool(0, pool));
  set(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, UINT64_MAX);
  const CUstream stream = new_stream();
  std::vector<CUdeviceptr> dead;
  std::string rungs;
  const auto climb = [&](size_t size, CUdeviceptr* block) {
    for (char rung = '0';; ++rung) {
      const CUresult status = cuMemAllocFromPoolAsync(block, size, pool, stream);
      if (status != CUDA_ERROR_OUT_OF_MEMORY || rung == '3') return rungs += rung, status;
      if (rung == '1') OK(cuCtxSynchronize());
      if (rung != '2') continue;
      for (; !dead.empty(); dead.pop_back()) OK(cuMemFreeAsync(dead.back(), stream));
      OK(cuCtxSynchronize());
      OK(cuMemPoolTrimTo(pool, 0));
      CHECK(reserved(pool) <= used(pool) + 64 * MIB);
    }
  };
  CUdeviceptr weights, temporary;
  OK(climb(array, &weights));
  fill(weights, array, 7, stream);
  for (int step = 0; step < 12; ++step) {
    OK(climb(array, &temporary));
    fill(temporary, array, step, stream);
    dead.push_back(temporary);
    CHECK(used(pool) == (dead.size() + 1) * array && reserved(pool) >= used(pool) && reserved(pool) <= hard_limit);
    CHECK(free_bytes() > 0 && pool_has(used(pool)));
  }
  EXPECT(CUDA_ERROR_OUT_OF_MEMORY, climb(hard_limit, &temporary));
  CHECK(rungs == "00000300030003" && used(pool) == array && ends_are(weights, array, 7, stream));
  // The pool that it has installed also serves a library's plain call.
  allocate(MIB, stream);
  CHECK(used(pool) == array + MIB && used(default_pool()) == 0);
}

CASE(special_pools_and_other_contexts_stay_with_the_driver) {
  start();
  const CUstream stream = new_stream();
  const CUmemoryPool without_waits = new_pool(0);
  set(without_waits, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0);
  const CUdeviceptr ours = allocate(MIB, stream);
  CUdeviceptr block;
  for (const CUmemoryPool pool : {new_pool(0, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), without_waits}) {
    OK(cuMemAllocFromPoolAsync(&block, MIB, pool, stream));
    CHECK(pool_has(MIB));
    OK(cuMemFreeAsync(block, stream));
  }
  OK(cuStreamSynchronize(stream));
  CUcontext other;
  OK(cuCtxCreate_v2(&other, 0, 0));
  const CUstream theirs = new_stream();
  const CUdeviceptr blocks[] = {allocate(MIB, theirs), allocate(MIB, nullptr), allocate_plain(MIB)};
  CHECK(pool_has(MIB));
  OK(cuCtxSynchronize());
  for (const CUdeviceptr each : blocks) OK(cuMemFreeAsync(each, theirs));
  OK(cuMemFreeAsync(ours, theirs));
  CHECK(pool_has(0));
  OK(cuCtxSynchronize());
  OK(cuCtxDestroy(other));
  OK(cuMemFreeAsync(allocate(MIB, stream), stream));
}

CASE(a_capture_gets_the_drivers_nodes) {
  start();
  const CUstream captured = new_stream(), other = new_stream();
  const CUdeviceptr result = allocate(MIB, captured), plain = allocate_plain(512);
  OK(cuStreamSynchronize(captured));
  OK(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
  const CUdeviceptr scratch = allocate(MIB, captured);
  fill(scratch, MIB, 5, captured);
  OK(cuMemcpyAsync(result, scratch, MIB, captured));
  OK(cuMemFreeAsync(scratch, captured));
  OK(cuMemFree(plain));
  const CUdeviceptr beside = allocate(200 * MIB, other);
  CHECK(pool_has(201 * MIB));
  OK(cuMemFreeAsync(beside, other));
  OK(cuStreamDestroy(other));
  CUgraph graph;
  OK(cuStreamEndCapture(captured, &graph));
  if (!FOUND(standin_stall)) {
    size_t nodes = 0;
    CUgraphExec ready;
    OK(FOUND(cuGraphGetNodes)(graph, nullptr, &nodes));
    OK(cuGraphInstantiateWithFlags(&ready, graph, 0));
    OK(cuGraphLaunch(ready, captured));
    CHECK(nodes == 4 && ends_are(result, MIB, 5, captured));
  }
  OK(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
  EXPECT(CUDA_ERROR_INVALID_VALUE, cuMemFreeAsync(result, captured));
  cuStreamEndCapture(captured, &graph);
  OK(cuMemFreeAsync(result, captured));
  CHECK(pool_has(0));
}

CASE(other_calls_get_the_free_memory) {
  start();
  const CUstream stream = new_stream();
  const size_t most = free_bytes() * 6 / 10 / (2 * MIB) * (2 * MIB);
  const auto cache = [&] {
    OK(cuMemFreeAsync(allocate(most, stream), stream));
    OK(cuStreamSynchronize(stream));
    CHECK(free_bytes() > most && (!is_on_pool() || pool_stats().held_bytes >= most));
  };
  cache();
  OK(cuMemFree(allocate_plain(most)));
  cache();
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  CUmemGenericAllocationHandle handle;
  OK(cuMemCreate(&handle, most, &properties, 0));
  EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemCreate(&handle, most, &properties, 0));
}

CASE(plain_memory_is_ready_everywhere_and_its_free_waits) {
  start();
  const CUstream slow = new_stream(), quick = new_stream();
  const CUdeviceptr first = allocate(64 * MIB, slow);
  delay(slow);
  fill(first, 64 * MIB, 1, slow);
  OK(cuMemFreeAsync(first, slow));
  const CUdeviceptr second = allocate_plain(64 * MIB);
  CHECK(pool_has(64 * MIB));
  fill(second, 64 * MIB, 2, quick);
  OK(cuCtxSynchronize());
  CHECK(ends_are(second, 64 * MIB, 2, quick));

  delay(slow);
  EXPECT(CUDA_ERROR_NOT_READY, cuStreamQuery(slow));
  OK(cuMemFree(second));
  OK(cuStreamQuery(slow));
  OK(cuMemFreeAsync(allocate_plain(MIB), quick));
  CHECK(pool_has(0) && used(default_pool()) == 0);
}

CASE(addresses_belong_to_their_blocks) {
  const CUcontext context = start();
  const size_t size = 70 * MIB + 5;
  const CUdeviceptr before = allocate_plain(3 * MIB), plain = allocate_plain(size), ordered = allocate(size, nullptr);
  for (const CUdeviceptr block : {plain, ordered}) {
    CUdeviceptr start = 0;
    size_t found = 0;
    OK(cuMemGetAddressRange(&start, &found, block + size - 1));
    CHECK(start == block && found == size);
    CUpointer_attribute names[] = {CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE};
    void* values[] = {&(start = 0), &(found = 0)};
    OK(cuPointerGetAttributes(2, names, values, block + 40 * MIB));
    CHECK(start == block && found == size);
    CUmemGenericAllocationHandle handle;
    CHECK(cuMemRetainAllocationHandle(&handle, reinterpret_cast<void*>(block)) != CUDA_SUCCESS);
  }
  CHECK(attribute_of(plain + 1, CU_POINTER_ATTRIBUTE_CONTEXT) == reinterpret_cast<cuuint64_t>(context));
  CHECK(attribute_of(plain, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE) == 1);
  CHECK(attribute_of(ordered, CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) == reinterpret_cast<cuuint64_t>(default_pool()));
  const cuuint64_t id = attribute_of(plain, CU_POINTER_ATTRIBUTE_BUFFER_ID);
  CHECK(id == attribute_of(plain + size - 1, CU_POINTER_ATTRIBUTE_BUFFER_ID));
  CHECK(id != attribute_of(before, CU_POINTER_ATTRIBUTE_BUFFER_ID));
  OK(cuMemFree(plain));
  const CUdeviceptr again = allocate_plain(size);
  CHECK(id != attribute_of(again, CU_POINTER_ATTRIBUTE_BUFFER_ID));
  if (!FOUND(standin_stall)) {
    const unsigned on = 1;
    OK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, again));
  }
}

constexpr size_t SHARED = 70 * MIB;

CASE(open_the_handle_on_standard_input) {
  CUipcMemHandle handle;
  CHECK(std::fread(&handle, sizeof handle, 1, stdin) == 1);
  start();
  CUdeviceptr block, start;
  size_t size;
  OK(cuIpcOpenMemHandle(&block, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
  OK(cuMemGetAddressRange(&start, &size, block + MIB));
  CHECK(start == block && size >= SHARED);
  fill(block, SHARED, byte_at(block + SHARED - 1, nullptr) + 1, nullptr);
  OK(cuCtxSynchronize());
  OK(cuIpcCloseMemHandle(block));
}

CASE(legacy_handles_open_in_other_processes) {
  start();
  const CUdeviceptr before = allocate_plain(3 * MIB), block = allocate_plain(SHARED);
  fill(before, 3 * MIB, 9, nullptr);
  fill(block, SHARED, 1, nullptr);
  OK(cuCtxSynchronize());
  CUipcMemHandle handles[2];
  OK(cuIpcGetMemHandle(&handles[0], block));
  OK(cuIpcGetMemHandle(&handles[1], block + 40 * MIB));
  for (const CUipcMemHandle& handle : {handles[0], handles[1], handles[0]}) {
    FILE* const child = popen((std::string(arguments[0]) + " open_the_handle_on_standard_input").c_str(), "w");
    CHECK(std::fwrite(&handle, sizeof handle, 1, child) == 1 && pclose(child) == 0);
  }
  CHECK(ends_are(block, SHARED, 4, nullptr) && ends_are(before, 3 * MIB, 9, nullptr));
  OK(cuMemFree(block));
  if (is_on_pool()) FOUND(ebbpool_ipc_collect)();
  CHECK(pool_has(3 * MIB));
}

// It frees what `cuMemAlloc` gave, and not what is stream-ordered.
CASE(the_program_goes_on_after_a_reset) {
  start();
  const size_t share = free_bytes() / 8;
  CUdeviceptr survivor = 0;
  for (int round = 1; round <= 6; ++round) {
    const CUstream stream = round % 4 == 1 ? nullptr : new_stream();
    if (const CUdeviceptr earlier = std::exchange(survivor, allocate(MIB, stream))) {
      CHECK(ends_are(earlier, MIB, round - 1, stream));
      OK(cuMemFreeAsync(earlier, stream));
      OK(cuStreamSynchronize(stream));
    }
    fill(survivor, MIB, round, stream);
    allocate_plain(share / 512 * 512);
    CHECK(pool_has(MIB + share / 512 * 512) && used(default_pool()) == MIB);
    OK(cuMemFreeAsync(allocate(share, stream), stream));
    OK(cuCtxSynchronize());
    // Every other time it is by a way that the pool does not see.
    Dl_info driver;
    dladdr(dlsym(RTLD_DEFAULT, "cuInit"), &driver);
    void* const reset = dlsym(round % 2 ? RTLD_DEFAULT : dlopen(driver.dli_fname, RTLD_NOW), "cuDevicePrimaryCtxReset_v2");
    OK(reinterpret_cast<decltype(&cuDevicePrimaryCtxReset)>(reset)(0));
    // A runtime starts the context again only once a call has failed.
    CUdeviceptr none;
    CHECK(cuMemAllocAsync(&none, MIB, nullptr) != CUDA_SUCCESS);
    start();
  }
  OK(cuMemFreeAsync(survivor, nullptr));
  OK(cuCtxSynchronize());
  CHECK(free_bytes() > 8 * share - (FOUND(standin_stall) ? 2 : 64) * MIB);
}

CASE(threads_free_each_others_blocks) {
  const CUcontext context = start();
  struct Live {
    CUdeviceptr block;
    size_t size;
    int byte;
  };
  std::mutex lock;
  std::vector<Live> all;
  const auto work = [&](int seed) {
    OK(cuCtxPushCurrent(context));
    std::minstd_rand dice(seed);
    CUstream stream = seed == 1 ? CU_STREAM_PER_THREAD : new_stream();
    for (int step = 0; step < 400; ++step) {
      const size_t size = 1 + dice() % (dice() % 8 ? 4096 : 3 * MIB);
      Live live{dice() % 8 ? allocate(size, stream) : allocate_plain(size), size, int(dice() % 256)};
      fill(live.block, size, live.byte, stream);
      OK(cuStreamSynchronize(stream));
      if (std::lock_guard held(lock); all.size() < 32) {
        all.push_back(live);
        continue;
      } else {
        std::swap(live, all[dice() % all.size()]);
      }
      CHECK(ends_are(live.block, live.size, live.byte, stream));
      CHECK(attribute_of(live.block + live.size - 1, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) == live.block);
      OK(dice() % 8 ? cuMemFreeAsync(live.block, stream) : cuMemFree(live.block));
      if (seed > 1 && dice() % 32 == 0) {
        OK(cuStreamDestroy(std::exchange(stream, new_stream())));
      }
    }
  };
  std::vector<std::thread> threads;
  for (int seed = 1; seed <= 4; ++seed) threads.emplace_back(work, seed);
  for (auto& thread : threads) thread.join();
  for (const Live& live : all) OK(cuMemFreeAsync(live.block, nullptr));
  // The driver's own count misses some frees by `cuMemFree`.
  CHECK(!is_on_pool() || (pool_has(0) && used(default_pool()) == 0));
}

// The rest need the pool, and most of them the stand-in.

CASE(a_limit_of_256_mib_holds_and_shows) {
  start();
  const CUdeviceptr first = allocate(200 * MIB, nullptr);
  CUdeviceptr second;
  EXPECT(CUDA_ERROR_OUT_OF_MEMORY, cuMemAllocAsync(&second, 100 * MIB, nullptr));
  CHECK(free_bytes() <= 56 * MIB);
  OK(cuMemFreeAsync(first, nullptr));
  CHECK(free_bytes() == 256 * MIB);
  allocate(250 * MIB, new_stream());
}

CASE(a_stream_outlives_its_destruction_while_a_buffer_needs_it) {
  start();
  const CUstream stream = new_stream(), later = new_stream();
  for (const CUstream each : {stream, later}) OK(cuMemFreeAsync(allocate(MIB, each), each));
  ebbpool_pool* pool;
  ebbpool_buffer buffer;
  CHECK(!FOUND(ebbpool_default_pool)(0, &pool) && !FOUND(ebbpool_buffer_create)(pool, MIB, stream, &buffer));
  OK(cuStreamDestroy(stream));
  CHECK(!FOUND(ebbpool_buffer_free)(buffer, nullptr) && !FOUND(ebbpool_trim)(pool, 0, true, nullptr, 0));
  OK(cuStreamDestroy(later));
  CHECK(FOUND(ebbpool_stream_release)(pool, stream) == EBBPOOL_INVALID_ARGUMENT);
}

CASE(blocks_stay_aligned_beside_other_callers_and_follow_the_default_pool) {
  start();
  const CUstream stream = new_stream();
  ebbpool_pool *pool, *next;
  void* theirs;
  const CUdeviceptr first = allocate(512, stream);
  CHECK(!FOUND(ebbpool_default_pool)(0, &pool) && !FOUND(ebbpool_allocate)(pool, 256, stream, &theirs));
  CHECK(allocate(512, stream) % 512 == 0);
  CHECK(attribute_of(CUdeviceptr(theirs) + 255, CU_POINTER_ATTRIBUTE_RANGE_START_ADDR) == CUdeviceptr(theirs));
  CHECK(!FOUND(ebbpool_allocate)(pool, 70 * MIB, stream, &theirs));
  const auto id_at = [&](size_t offset) { return attribute_of(CUdeviceptr(theirs) + offset, CU_POINTER_ATTRIBUTE_BUFFER_ID); };
  CHECK(id_at(0) == id_at(69 * MIB));
  CHECK(!FOUND(ebbpool_pool_create)(nullptr, &next) && !FOUND(ebbpool_set_default_pool)(next));
  allocate(MIB, stream);
  OK(cuMemFreeAsync(first, stream));
  CHECK(pool_has(MIB));
  OK(cuStreamDestroy(stream));
}

CASE(a_trim_that_queued_work_hinders_is_made_good_by_the_next) {
  start();
  const CUstream stream = new_stream();
  const CUmemoryPool pool = default_pool();
  allocate_plain(MIB);
  const CUdeviceptr block = allocate(512 * MIB, stream);
  delay(stream);
  OK(cuMemFreeAsync(block, stream));
  OK(cuMemPoolTrimTo(pool, 0));
  CHECK(reserved(pool) >= 480 * MIB);
  OK(cuStreamSynchronize(stream));
  OK(cuMemPoolTrimTo(pool, 0));
  CHECK(reserved(pool) == 0 && pool_stats().held_bytes <= 32 * MIB);
}

// It would make the blocking streams wait for each other.
CASE(the_pool_records_nothing_on_a_busy_legacy_stream) {
  start();
  const CUstream stream = new_stream();
  OK(cuMemFreeAsync(allocate(600 * MIB, nullptr), nullptr));
  delay(stream);
  allocate(600 * MIB, stream);
  CHECK(FOUND(standin_legacy_records)() == 0);
}

CASE(a_free_works_in_a_capture_on_a_full_device) {
  start();
  const CUstream stream = new_stream();
  const CUdeviceptr blocks[] = {allocate_plain(MIB), allocate_plain(MIB)};
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  CUdeviceptr filler;
  for (size_t size = 1024 * MIB; size; size /= 2) cuMemAlloc(&filler, size);
  for (const CUdeviceptr block : blocks) OK(cuMemFree(block));
  CHECK(pool_has(0));
}

CASE(a_capture_ends_with_its_context) {
  start();
  OK(cuStreamBeginCapture(new_stream(), CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(cuDevicePrimaryCtxReset(0));
  start();
  allocate_plain(MIB);
  CUcontext other;
  OK(cuCtxCreate_v2(&other, 0, 0));
  OK(cuStreamBeginCapture(new_stream(), CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(cuCtxDestroy(other));
  allocate_plain(MIB);
  CHECK(pool_has(2 * MIB));
}

CASE(access_to_a_memory_pool_covers_ours) {
  start();
  const auto grant = [](CUmemoryPool pool, int peer) {
    const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, peer}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    OK(cuMemPoolSetAccess(pool, &access, 1));
  };
  grant(default_pool(), 1);
  grant(new_pool(0, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR), 2);
  allocate(MIB, nullptr);
  CHECK(FOUND(standin_granted_devices)() == 0b011);
  grant(default_pool(), 2);
  CHECK(FOUND(standin_granted_devices)() == 0b111);
}

// One refusal may fail one of the program's calls, which then works when it is made again.
static void run_with_refusal(int calls) {
  const CUcontext context = start();
  int failures = 0;
#define TWICE(call) ((call) == CUDA_SUCCESS ? void() : (++failures, OK(call)))
  FOUND(standin_refuse)(calls);
  CUstream streams[2];
  CUdeviceptr kept, block, plain;
  CUipcMemHandle handle;
  for (CUstream& stream : streams) TWICE(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  TWICE(cuMemAllocAsync(&kept, MIB, streams[0]));
  std::memset(reinterpret_cast<void*>(kept), 7, MIB);
  for (const CUstream stream : {streams[0], CU_STREAM_PER_THREAD}) {
    TWICE(cuMemAllocAsync(&block, 3 * MIB, stream));
    TWICE(cuMemAlloc(&plain, MIB));
    for (const CUdeviceptr each : {block, plain}) std::memset(reinterpret_cast<void*>(each), 1, MIB);
    // The driver may have served it.
    cuIpcGetMemHandle(&handle, plain);
    TWICE(cuMemFreeAsync(block, stream == streams[0] ? streams[1] : stream));
    TWICE(cuMemFree(plain));
  }
  TWICE(cuStreamDestroy(streams[0]));
  TWICE(cuStreamSynchronize(streams[1]));
  const bool was_refused = FOUND(standin_refuse)(-1);
  const auto* bytes = reinterpret_cast<unsigned char*>(kept);
  CHECK(failures <= 1 && std::count(bytes, bytes + MIB, 7) == MIB);
  OK(cuMemFreeAsync(kept, streams[1]));
  OK(cuCtxPushCurrent(context));
  OK(cuMemFreeAsync(allocate(MIB, streams[1]), streams[1]));
  CHECK(used(default_pool()) == 0 && pool_has(0));
  std::exit(was_refused ? 0 : 42);
}

CASE(every_driver_call_fails_in_turn) {
  int calls = 0, status;
  while ((status = status_of_child([&] { run_with_refusal(calls); })) == 0) ++calls;
  std::printf("call %d\n", calls);
  std::fflush(stdout);
  CHECK(status == 42 && calls > 50);
}

CASE(a_forked_child_leaves_the_parents_memory_alone) {
  start();
  const CUstream stream = new_stream();
  const CUdeviceptr block = allocate(MIB, stream);
  fill(block, MIB, 3, stream);
  CHECK(status_of_child([] {}) == 0 && ends_are(block, MIB, 3, stream));
  // The stand-in ends a child that calls it.
  if (!FOUND(standin_stall)) CHECK(status_of_child([&] { cuMemFreeAsync(block, stream); }) == 0);
  CHECK(ends_are(block, MIB, 3, stream) && pool_has(MIB));
}

// The handler is older than the driver's, and so runs after that.
CASE(frees_may_come_after_the_drivers_end) {
  static CUstream stream;
  static CUdeviceptr ordered[2], plain;
  std::atexit([] {
    const CUresult all[] = {cuMemFreeAsync(ordered[0], stream), cuMemFreeAsync(ordered[1], CU_STREAM_PER_THREAD),
                            cuMemFree(plain), cuStreamDestroy(stream)};
    for (const CUresult status : all) CHECK(status == CUDA_SUCCESS || status == CUDA_ERROR_DEINITIALIZED);
  });
  start();
  stream = new_stream(), plain = allocate_plain(MIB);
  for (CUdeviceptr& block : ordered) block = allocate(MIB, stream);
}

int main(int, char** given) {
  arguments = given;
  cases.at(given[1])();
}

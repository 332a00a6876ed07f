// What the cases of programs.cpp share. They call the driver as any program does, and only look at the pool.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <ebbpool.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>

constexpr size_t MIB = 1 << 20;

#define CHECK(condition) ((condition) ? void() : fail(__LINE__, #condition, 0))
#define EXPECT(status, call) [&](CUresult got) { got == (status) ? void() : fail(__LINE__, #call, got); }(call)
#define OK(call) EXPECT(CUDA_SUCCESS, call)

// A function that the program was not linked with, or null.
#define FOUND(name) reinterpret_cast<decltype(&name)>(dlsym(RTLD_DEFAULT, #name))

inline std::map<std::string, void (*)()> cases;
inline char** arguments;
#define CASE(name)                                  \
  static void name();                               \
  static const auto name##_is_known = cases[#name] = name; \
  static void name()

extern "C" {
void standin_stall();
int standin_refuse(int64_t calls);
int standin_granted_devices();
int standin_legacy_records();
}

[[noreturn]] inline void fail(int line, const char* what, int status) {
  std::fprintf(stderr, "line %d: %s (%d)\n", line, what, status);
  _exit(1);
}

inline bool is_on_pool() { return FOUND(ebbpool_find_default_pool); }

// Zeros if there is no pool.
inline ebbpool_stats pool_stats() {
  ebbpool_stats stats{};
  ebbpool_pool* pool = nullptr;
  if (is_on_pool() && FOUND(ebbpool_find_default_pool)(0, &pool) == EBBPOOL_OK && pool) {
    FOUND(ebbpool_get_stats)(pool, &stats, sizeof stats);
    FOUND(ebbpool_pool_release)(pool);
  }
  return stats;
}

// On the driver alone there is nothing to check.
inline bool pool_has(size_t live) { return !is_on_pool() || pool_stats().live_bytes == live; }

inline CUcontext start(int device = 0) {
  CUcontext context;
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxPushCurrent(context));
  return context;
}

// The header hides the form that every driver has.
extern "C" CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device);

inline CUstream new_stream() {
  CUstream stream;
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

inline CUdeviceptr allocate(size_t size, CUstream stream) {
  CUdeviceptr block;
  OK(cuMemAllocAsync(&block, size, stream));
  return block;
}

inline CUdeviceptr allocate_plain(size_t size) {
  CUdeviceptr block;
  OK(cuMemAlloc(&block, size));
  return block;
}

inline void fill(CUdeviceptr block, size_t size, int byte, CUstream stream) { OK(cuMemsetD8Async(block, byte, size, stream)); }

inline int byte_at(CUdeviceptr address, CUstream stream) {
  unsigned char byte = 0;
  OK(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(&byte), address, 1, stream));
  OK(cuStreamSynchronize(stream));
  return byte;
}

inline bool ends_are(CUdeviceptr block, size_t size, int byte, CUstream stream) {
  return byte_at(block, stream) == byte && byte_at(block + size - 1, stream) == byte;
}

// What is queued on `stream` after this runs much later, or on the stand-in only seems to.
inline void delay(CUstream stream) {
  if (FOUND(standin_stall)) return FOUND(standin_stall)();
  OK(FOUND(cuLaunchHostFunc)(stream, [](void*) { usleep(300'000); }, nullptr));
}

inline size_t free_bytes() {
  size_t free, total;
  OK(cuMemGetInfo(&free, &total));
  return free;
}

inline CUmemoryPool default_pool() {
  CUmemoryPool pool;
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  return pool;
}

inline CUmemoryPool new_pool(size_t max_size, CUmemAllocationHandleType handles = CU_MEM_HANDLE_TYPE_NONE) {
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.handleTypes = handles;
  properties.maxSize = max_size;
  CUmemoryPool pool;
  OK(cuMemPoolCreate(&pool, &properties));
  return pool;
}

inline cuuint64_t get(CUmemoryPool pool, CUmemPool_attribute attribute) {
  cuuint64_t value;
  OK(cuMemPoolGetAttribute(pool, attribute, &value));
  return value;
}

inline void set(CUmemoryPool pool, CUmemPool_attribute attribute, cuuint64_t value) {
  OK(cuMemPoolSetAttribute(pool, attribute, &value));
}

inline cuuint64_t used(CUmemoryPool pool) { return get(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT); }
inline cuuint64_t reserved(CUmemoryPool pool) { return get(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT); }

inline cuuint64_t attribute_of(CUdeviceptr address, CUpointer_attribute attribute) {
  cuuint64_t value = 0;
  OK(cuPointerGetAttribute(&value, attribute, address));
  return value;
}

// What most tests start from.
#pragma once

#include <dlfcn.h>

#include <atomic>
#include <cstdint>
#include <thread>

#include "../check.hpp"

inline ebbpool_status create(std::vector<const char*> settings, ebbpool_pool** out) {
  settings.push_back(nullptr);
  return ebbpool_pool_create(settings.data(), out);
}

inline ebbpool_stats stats_of(const ebbpool_pool* pool) {
  ebbpool_stats stats;
  OK(ebbpool_get_stats(pool, &stats, sizeof stats));
  return stats;
}

// A destructor for hooks and wrapped memory, whose user data is an int.
inline void count(void* user) { ++*static_cast<int*>(user); }

template <class Work>
void on_threads(int threads, Work work) {
  std::vector<std::thread> all;
  for (int i = 0; i < threads; ++i) all.emplace_back(work, i);
  for (std::thread& thread : all) thread.join();
}

// A pool and a stream.
struct Rig {
  ebbpool_pool* pool = nullptr;
  ebbpool_stream stream = nullptr;

  explicit Rig(std::vector<const char*> settings = {}) {
    OK(create(settings, &pool));
    stream = new_stream();
  }
  Rig(const Rig&) = delete;
  ~Rig() {
    OK(ebbpool_stream_release(pool, stream));
    OK(ebbpool_pool_release(pool));
  }

  ebbpool_stream new_stream(std::uint32_t flags = 0) const {
    ebbpool_stream made;
    OK(ebbpool_stream_create(pool, flags, &made));
    return made;
  }

  // A stream of the program's own, which lasts as long as the process. On the host, any value is one.
  ebbpool_stream foreign_stream() const {
    static std::uintptr_t made = 0;
    ebbpool_stream foreign = reinterpret_cast<ebbpool_stream>(0x10000 * ++made);
    if (on_gpu(pool)) {
      void* context;
      CHECK(driver<void**, int>("cuDevicePrimaryCtxRetain")(&context, 0) == 0);
      CHECK(driver<void*>("cuCtxSetCurrent")(context) == 0);
      CHECK(driver<void**, unsigned>("cuStreamCreate")(&foreign, 1) == 0);
    }
    return foreign;
  }

  void* allocate(std::size_t size) const {
    void* pointer;
    OK(ebbpool_allocate(pool, size, stream, &pointer));
    return pointer;
  }

  ebbpool_buffer filled(std::size_t size, char byte) const {
    ebbpool_buffer buffer;
    OK(ebbpool_buffer_create(pool, size, stream, &buffer));
    OK(ebbpool_buffer_fill(buffer, 0, size, &byte, 1, stream));
    return buffer;
  }

  std::string read(ebbpool_buffer buffer, std::size_t offset, std::size_t size) const {
    std::string bytes(size, '?');
    OK(ebbpool_buffer_read(buffer, offset, bytes.data(), size, stream));
    return bytes;
  }

  std::uint64_t live() const { return stats_of(pool).live_bytes; }

  template <class... Arguments>
  static int (*driver(const char* name))(Arguments...) {
    return reinterpret_cast<int (*)(Arguments...)>(dlsym(dlopen("libcuda.so.1", RTLD_NOW), name));
  }
};

// Frees a reference, and says whether the memory went back.
inline bool returns(ebbpool_buffer buffer) {
  bool returned;
  OK(ebbpool_buffer_free(buffer, &returned));
  return returned;
}

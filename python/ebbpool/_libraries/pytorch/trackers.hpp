// Those who follow the allocator's segments, as NCCL does to register them.
//
// A registration keeps the physical memory that was at an address, and the pool may map other memory there at any time.
// So they hear only of the segments of custom pools, which stay as they are. They also find segments in snapshots.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>

#include <cstring>
#include <mutex>
#include <vector>

#include "compat.hpp"

namespace ebbpool_torch {

class Trackers {
 public:
  void attach(caching::AllocatorTraceTracker tracker) {
    const std::lock_guard lock(mutex_);
    all_.push_back(std::move(tracker));
  }

  void tell(const caching::TraceEntry &entry) {
    std::unique_lock lock(mutex_);
    const auto all = all_;
    lock.unlock();
    for (const auto &tracker : all) tracker(entry);
  }

 private:
  std::mutex mutex_;
  std::vector<caching::AllocatorTraceTracker> all_;
};

// Whether the code at `caller` takes a snapshot only to show it: PyTorch's Python binding, or its pickler for C++.
inline bool only_shows_snapshots(const void *caller) {
  Dl_info info{};
  const auto has = [](const char *name, const char *part) { return name && std::strstr(name, part); };
  return dladdr(caller, &info) &&
         (has(info.dli_fname, "libtorch_python") || has(info.dli_sname, "_memory_snapshot_pickled"));
}

}  // namespace ebbpool_torch

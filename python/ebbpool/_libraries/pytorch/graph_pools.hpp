// PyTorch's private pools on one device, each of which is a graph pool, and which allocations now go to them.
//
// A capture is announced to the pool for as long as its route exists.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "pool.hpp"
#include "streams.hpp"

namespace ebbpool_torch {

class GraphPools {
 public:
  using Id = c10::MempoolId_t;
  using Filter = std::function<bool(cudaStream_t)>;

  explicit GraphPools(Pool &pool) : pool_(pool) {}

  // Adds a use, and makes the graph pool for the first.
  ebbpool_graph_pool retain(Id id) {
    const ebbpool_pool *pool = pool_.get();
    const std::lock_guard lock(mutex_);
    auto found = entries_.find(id);
    if (found == entries_.end()) {
      ebbpool_graph_pool created = 0;
      check(ebbpool_graph_pool_create(pool, &created), "create a graph pool");
      found = entries_.emplace(id, Entry{created, 0}).first;
    }
    ++found->second.uses;
    return found->second.graph_pool;
  }

  void release(Id id) {
    std::unique_lock lock(mutex_);
    if (--entry(id).uses > 0) return;
    const ebbpool_graph_pool graph_pool = entry(id).graph_pool;
    entries_.erase(id);
    lock.unlock();
    check(ebbpool_graph_pool_release(pool_.get(), graph_pool), "release a graph pool");
  }

  int uses(Id id) {
    const std::lock_guard lock(mutex_);
    return entry(id).uses;
  }

  ebbpool_graph_pool get(Id id) {
    const std::lock_guard lock(mutex_);
    return entry(id).graph_pool;
  }

  // {0, 0}, as for ordinary memory, once PyTorch has released it.
  Id id_of(ebbpool_graph_pool graph_pool) {
    const std::lock_guard lock(mutex_);
    for (const auto &[id, entry] : entries_) {
      if (entry.graph_pool == graph_pool) return id;
    }
    return {0, 0};
  }

  // Adds a use, and sends it the allocations that `filter` accepts. PyTorch does not say whether `current` is about to
  // capture. But a capture's filter accepts no stream until it has begun, and every other accepts the current one.
  void begin(Id id, Filter filter, c10::cuda::CUDAStream current) {
    end_failed_captures();
    const ebbpool_graph_pool graph_pool = retain(id);
    if (resume(id, filter)) return;
    const bool captures = !filter(current.stream());
    if (captures) check(ebbpool_announce_capture(pool_.get()), "announce a capture");
    const std::lock_guard lock(mutex_);
    routes_.push_back({id, graph_pool, std::move(filter), captures, current, std::this_thread::get_id()});
    any_route_ = true;
  }

  // There may be no route left: a graph's destructor ends that of a capture which was already found to have failed.
  void end(Id id) {
    if (pause(id)) return;
    const auto self = std::this_thread::get_id();
    if (end_last([&](const Route &route) { return route.id == id && route.thread == self; })) return;
    end_last([&](const Route &route) { return route.id == id; });
  }

  // Where an allocation on `stream` goes, if not to the pool itself. The innermost route wins.
  std::optional<ebbpool_graph_pool> route(cudaStream_t stream) {
    if (!any_route_.load()) return std::nullopt;
    end_failed_captures();
    const std::lock_guard lock(mutex_);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
      if (route->filter && route->filter(stream)) return route->graph_pool;
    }
    return std::nullopt;
  }

  // PyTorch may never end the route of a capture that failed, and the pool would hold back its fences and collectors
  // for ever. Only the thread that began one can tell it from a capture that is just starting.
  void end_failed_captures() {
    const auto self = std::this_thread::get_id();
    end_last([&](const Route &route) {
      return route.captures && route.thread == self && !is_external(route.stream) && !is_capturing(route.stream);
    });
  }

 private:
  struct Entry {
    ebbpool_graph_pool graph_pool;
    int uses;
  };

  struct Route {
    Id id;
    ebbpool_graph_pool graph_pool;
    // Empty while the route is paused.
    Filter filter;
    bool captures;
    c10::cuda::CUDAStream stream;
    std::thread::id thread;
  };

  Entry &entry(Id id) {
    const auto found = entries_.find(id);
    TORCH_CHECK(found != entries_.end(), "there is no memory pool (", id.first, ", ", id.second, ") on device ",
                int{pool_.device()}, ": it was never used there, or has been released");
    return found->second;
  }

  static bool is_capturing(c10::cuda::CUDAStream stream) {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    C10_CUDA_CHECK_WARN(cudaStreamIsCapturing(stream.stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  // On each side of a conditional node, PyTorch ends a capture's route and begins it again with another filter. The
  // capture goes on meanwhile, so it has to stay announced.
  bool pause(Id id) {
    const std::lock_guard lock(mutex_);
    Route *const route = own_capture(id);
    if (!route || !is_capturing(route->stream)) return false;
    route->filter = nullptr;
    return true;
  }

  bool resume(Id id, const Filter &filter) {
    const std::lock_guard lock(mutex_);
    Route *const route = own_capture(id);
    if (!route || route->filter) return false;
    route->filter = filter;
    return true;
  }

  // This thread's innermost route to the graph pool, if that is a capture's.
  Route *own_capture(Id id) {
    const auto self = std::this_thread::get_id();
    const auto is_own = [&](const Route &route) { return route.id == id && route.thread == self; };
    const auto found = std::find_if(routes_.rbegin(), routes_.rend(), is_own);
    return found != routes_.rend() && found->captures ? &*found : nullptr;
  }

  template <class Matches>
  bool end_last(Matches matches) {
    std::unique_lock lock(mutex_);
    const auto found = std::find_if(routes_.rbegin(), routes_.rend(), matches);
    if (found == routes_.rend()) return false;
    const bool captured = found->captures;
    routes_.erase(std::next(found).base());
    any_route_ = !routes_.empty();
    lock.unlock();
    if (captured) check(ebbpool_end_announcement(pool_.get()), "end a capture");
    return true;
  }

  Pool &pool_;
  std::atomic<bool> any_route_{false};
  std::mutex mutex_;
  std::map<Id, Entry> entries_;
  std::vector<Route> routes_;
};

}  // namespace ebbpool_torch

// PyTorch's private pools on one device, and which allocations now go to them. Each is a graph pool, or a custom pool.
//
// A capture is announced to the pool for as long as its route exists.
#pragma once

#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "custom_pool.hpp"
#include "pool.hpp"
#include "streams.hpp"

namespace ebbpool_torch {

class PrivatePools {
 public:
  using Id = c10::MempoolId_t;
  using Filter = std::function<bool(cudaStream_t)>;
  using CustomPools = std::vector<std::shared_ptr<CustomPool>>;

  PrivatePools(Pool &pool, Trackers &trackers)
      : pool_(pool), trackers_(trackers), custom_pools_{std::make_shared<CustomPool>(pool, trackers, Id{}, nullptr)} {}

  // Adds a use. The first makes a graph pool, or with an `allocator` a custom pool.
  [[gnu::cold]] Source retain(Id id, std::shared_ptr<caching::CUDAAllocator> allocator = nullptr) {
    const ebbpool_pool *pool = pool_.get();
    const std::lock_guard lock(mutex_);
    Source source = entries_.count(id) ? entry(id).source : Source{};
    if (source == Source{} && allocator) {
      source.custom = custom_pools_.emplace_back(new CustomPool(pool_, trackers_, id, std::move(allocator))).get();
    } else if (source == Source{}) {
      check(ebbpool_graph_pool_create(pool, &source.graph_pool), "create a graph pool");
    }
    entries_[id].source = source;
    ++entries_[id].uses;
    return source;
  }

  [[gnu::cold]] void release(Id id) {
    std::unique_lock lock(mutex_);
    Entry &released = entry(id);
    released.failed_uses = std::min(released.failed_uses, --released.uses);
    drop_if_unused(id, lock);
  }

  int uses(Id id) {
    const std::lock_guard lock(mutex_);
    return entry(id).uses;
  }

  Source get(Id id) {
    const std::lock_guard lock(mutex_);
    const Source source = entry(id).source;
    TORCH_CHECK(source != Source{}, "the memory pool (", id.first, ", ", id.second, ") went with its failed capture");
    return source;
  }

  // {0, 0}, as for ordinary memory, once PyTorch has released it.
  Id id_of(Source source) {
    if (source == Source{}) return {0, 0};
    const std::lock_guard lock(mutex_);
    for (const auto &[id, entry] : entries_) {
      if (entry.source == source) return id;
    }
    return {0, 0};
  }

  // Whether other requests may have its free memory, rather than fail.
  void set_lends(Id id, bool lends) {
    const std::lock_guard lock(mutex_);
    entry(id).lends = lends;
  }

  std::vector<Id> lenders() {
    const std::lock_guard lock(mutex_);
    std::vector<Id> ids;
    for (const auto &[id, entry] : entries_) {
      if (entry.lends) ids.push_back(id);
    }
    return ids;
  }

  // Those that have been released too, until their segments are gone.
  CustomPools custom_pools() {
    const std::lock_guard lock(mutex_);
    return custom_pools_;
  }

  // Gives back the idle segments of the custom pools that have been released, and says whether there were any.
  [[gnu::cold]] bool trim_custom_pools() {
    if (is_capturing()) return false;
    bool any = false;
    for (const auto &custom : custom_pools()) {
      if (id_of({0, custom.get()}) != Id{0, 0}) continue;
      custom->poll(true);
      any |= custom->release_idle();
      const std::lock_guard lock(mutex_);
      if (custom->caches() && custom->is_empty()) std::erase(custom_pools_, custom);
    }
    return any;
  }

  // Without it, what no route takes goes to the custom pool that caches nothing.
  void set_caching(bool caching) {
    const std::lock_guard lock(mutex_);
    fallback_.custom = caching ? nullptr : custom_pools_.front().get();
    update_is_routing();
  }

  // Whether one of PyTorch's captures is under way, or about to be.
  bool is_capturing() {
    const std::lock_guard lock(mutex_);
    return std::any_of(routes_.begin(), routes_.end(), [](const Route &route) { return route.captures; });
  }

  // Adds a use, and sends it the allocations that `filter` accepts. PyTorch does not say whether `current` is about to
  // capture. But a capture's filter accepts no stream until it has begun, and every other accepts the current one.
  [[gnu::cold]] void begin(Id id, Filter filter, c10::cuda::CUDAStream current) {
    end_failed_captures();
    const Source source = retain(id);
    if (resume(id, filter)) return;
    const bool captures = !filter(current.stream());
    if (captures) check(ebbpool_announce_capture(pool_.get()), "announce a capture");
    const std::lock_guard lock(mutex_);
    routes_.push_back({id, source, std::move(filter), captures, current, std::this_thread::get_id()});
    update_is_routing();
  }

  // There may be no route left: a graph's destructor ends that of a capture which was already found to have failed.
  // It then releases that use itself.
  [[gnu::cold]] void end(Id id) {
    if (pause(id)) return;
    const auto self = std::this_thread::get_id();
    if (end_last([&](const Route &route) { return route.id == id && route.thread == self; })) return;
    if (end_last([&](const Route &route) { return route.id == id; })) return;
    const std::lock_guard lock(mutex_);
    if (entries_.count(id) && entry(id).failed_uses > 0) --entry(id).failed_uses;
  }

  // Whether any allocation may go elsewhere than to the pool itself.
  [[gnu::always_inline]] bool is_routing() const { return is_routing_.load(); }

  // Where an allocation on `stream` goes. The innermost route wins.
  Source route(cudaStream_t stream) {
    if (!is_routing()) return {};
    end_failed_captures();
    const std::lock_guard lock(mutex_);
    for (auto route = routes_.rbegin(); route != routes_.rend(); ++route) {
      if (route->filter && route->filter(stream)) return route->source;
    }
    return fallback_;
  }

  // PyTorch may never end the route of a capture that failed, and the pool would hold back its fences and collectors
  // for ever. Nor may it release that use. Only the thread that began one can tell it from one that is just starting.
  void end_failed_captures() {
    const auto self = std::this_thread::get_id();
    Id id;
    const auto has_failed = [&](const Route &route) {
      id = route.id;
      return route.captures && route.thread == self && !is_external(route.stream) && !is_capturing(route.stream);
    };
    if (!end_last(has_failed)) return;
    std::unique_lock lock(mutex_);
    if (!entries_.count(id)) return;
    ++entry(id).failed_uses;
    drop_if_unused(id, lock);
  }

 private:
  struct Entry {
    // Empty while its only uses are failed ones.
    Source source;
    int uses = 0;
    // Those of captures that failed. They keep no memory, as PyTorch may never release them.
    int failed_uses = 0;
    bool lends = false;
  };

  struct Route {
    Id id;
    Source source;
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

  // It lets go of the lock.
  void drop_if_unused(Id id, std::unique_lock<std::mutex> &lock) {
    if (entry(id).uses > entry(id).failed_uses) return;
    const Source source = std::exchange(entry(id).source, {});
    if (entry(id).uses == 0) entries_.erase(id);
    lock.unlock();
    if (source.graph_pool) check(ebbpool_graph_pool_release(pool_.get(), source.graph_pool), "release a graph pool");
  }

  void update_is_routing() { is_routing_ = !routes_.empty() || fallback_.custom; }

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

  // This thread's innermost route to the private pool, if that is a capture's.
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
    update_is_routing();
    lock.unlock();
    if (captured) check(ebbpool_end_announcement(pool_.get()), "end a capture");
    return true;
  }

  Pool &pool_;
  Trackers &trackers_;
  std::atomic<bool> is_routing_{false};
  std::mutex mutex_;
  std::map<Id, Entry> entries_;
  std::vector<Route> routes_;
  Source fallback_;
  // The first is the one that caches nothing.
  CustomPools custom_pools_;
};

}  // namespace ebbpool_torch

// A MemPool with its own allocator: segments from that, cut into blocks for the stream that first asked for each.
//
// Programs count on how PyTorch's allocator does this. The segments have its sizes, and stay until the MemPool is gone.
// No choice depends on an address, so ranks that allocate alike get the same offsets in the same segments.
//
// No lock is held while that allocator runs, as it may be written in Python.
#pragma once

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "ledger.hpp"
#include "pool.hpp"
#include "ranges.hpp"
#include "trackers.hpp"

namespace ebbpool_torch {

class CustomPool {
 public:
  // With no `allocator` it caches nothing: each block is a segment from `cudaMalloc`, which memory checkers can see.
  CustomPool(Pool &pool, Trackers &trackers, c10::MempoolId_t id, std::shared_ptr<caching::CUDAAllocator> allocator)
      : pool_(pool), trackers_(trackers), id_(id), allocator_(std::move(allocator)) {}

  bool caches() const { return allocator_ != nullptr; }

  void never_split() { splits_ = false; }

  bool is_empty() {
    const std::lock_guard lock(mutex_);
    return parts_.empty();
  }

  // Gives `block` the shortest free part that holds it, if there is one.
  [[gnu::cold]] bool reuse(Block &block) {
    const std::lock_guard lock(mutex_);
    const auto stream = reinterpret_cast<uintptr_t>(block.stream.stream());
    const auto best = free_.lower_bound({stream, block.is_large(), block.size(), 0, 0});
    if (!caches() || best == free_.end()) return false;
    const Segment &segment = parts_.at(best->second).segment;
    if (segment.stream != stream || segment.is_large != block.is_large()) return false;
    take(best->second, best->second, block);
    return true;
  }

  // Gives `block` a new segment, or says why there is no memory for one.
  [[gnu::cold]] bool grow(Block &block, std::string &cause) {
    const size_t size = segment_size(block);
    if (!pool_.add_external(size)) return cause = ebbpool_last_error(), false;
    void *pointer = nullptr;
    try {
      pointer = allocate(caches() ? size : block.requested);
    } catch (...) {
      pool_.remove_external(size, false);
      throw;
    }
    if (!pointer) {
      pool_.remove_external(size, false);
      return cause = caches() ? "the MemPool's own allocator has no memory" : "cudaMalloc has no memory", false;
    }
    std::unique_lock lock(mutex_);
    const auto stream = reinterpret_cast<uintptr_t>(block.stream.stream());
    const Segment segment{reinterpret_cast<uintptr_t>(pointer), size, stream, block.is_large(), segments_made_++};
    add_free(segment.address, size, segment);
    take(segment.address, segment.address, block);
    lock.unlock();
    tell(caching::TraceEntry::SEGMENT_ALLOC, segment);
    return true;
  }

  // Makes `block` live again at its old address.
  [[gnu::cold]] void revive(Block block) {
    const std::lock_guard lock(mutex_);
    const auto found = part_at(block.address());
    TORCH_CHECK(found != parts_.end() && found->second.state == FREE &&
                    block.address() + block.size() <= found->first + found->second.size,
                "cannot restore a checkpoint, as ", block.pointer(), " is not free in its MemPool");
    take(found->first, block.address(), block);
  }

  // With `users`, the block is pending until `poll` has seen them get past their work on it.
  [[gnu::cold]] void free(const Block &block, const Users &users) {
    const std::lock_guard lock(mutex_);
    if (users.empty() || !caches()) return merge(block.address());
    parts_.at(block.address()).state = PENDING;
    for (const c10::cuda::CUDAStream user : users) waits_.push_back({block.address(), user, nullptr});
    parts_.at(block.address()).waits = users.size();
  }

  // Not during a capture, which an event could end. A block whose event fails stays pending.
  [[gnu::cold]] void poll(bool may_wait) {
    std::unique_lock lock(mutex_);
    std::vector<Wait> waits = std::exchange(waits_, {});
    for (Wait &wait : waits) {
      lock.unlock();
      const bool is_over = has_passed(wait, may_wait);
      lock.lock();
      if (!is_over) {
        waits_.push_back(wait);
      } else if (--parts_.at(wait.address).waits == 0) {
        merge(wait.address);
      }
    }
  }

  // Gives back the segments that are wholly free, and says whether there were any. Not during a capture.
  [[gnu::cold]] bool release_idle() {
    const c10::cuda::CUDAGuard guard(pool_.device());
    bool any = false;
    while (const std::optional<Segment> segment = remove_idle()) {
      // An allocator may unmap it with no wait of its own.
      if (caches() && cudaDeviceSynchronize() != cudaSuccess) cudaGetLastError();
      any = true;
      pool_.remove_external(segment->size, true);
      tell(caching::TraceEntry::SEGMENT_FREE, *segment);
      void *const pointer = reinterpret_cast<void *>(segment->address);
      if (caches()) {
        allocator_->raw_delete(pointer);
      } else {
        C10_CUDA_CHECK(cudaFree(pointer));
      }
    }
    return any;
  }

  // The segment that has the live `block`.
  Range segment_of(const Block &block) {
    const std::lock_guard lock(mutex_);
    const Segment &segment = parts_.at(block.address()).segment;
    return range_of(segment.address, segment.size);
  }

  void list_pending(Ranges &ranges) {
    const std::lock_guard lock(mutex_);
    for (const Wait &wait : waits_) {
      const bool is_listed = !ranges.empty() && ranges.back().address == wait.address;
      if (!is_listed) ranges.push_back(range_of(wait.address, parts_.at(wait.address).size));
    }
  }

  [[gnu::cold]] void list_segments(std::vector<caching::SegmentInfo> &segments) {
    const std::lock_guard lock(mutex_);
    for (const auto &[address, part] : parts_) {
      if (address == part.segment.address) {
        caching::SegmentInfo &info = segments.emplace_back();
        info.device = pool_.device();
        info.address = address;
        info.stream = reinterpret_cast<cudaStream_t>(part.segment.stream);
        info.is_large = part.segment.is_large;
        info.owner_private_pool_id = id_;
        compat::set_registration_counter(info, part.segment.serial);
      }
      add_block(segments.back(), part.size, part.requested, part.state);
    }
  }

 private:
  struct Segment {
    uintptr_t address;
    size_t size;
    uintptr_t stream;
    bool is_large;
    int serial;
  };

  struct Part {
    size_t size, requested;
    BlockState state;
    // The streams that it is pending on.
    size_t waits;
    Segment segment;
  };

  struct Wait {
    uintptr_t address;
    c10::cuda::CUDAStream stream;
    // Null until it is recorded.
    cudaEvent_t event;
  };

  using Parts = std::map<uintptr_t, Part>;
  using Key = std::tuple<uintptr_t, bool, size_t, int, uintptr_t>;

  static Key key_of(const Parts::value_type &entry) {
    const auto &[address, part] = entry;
    return {part.segment.stream, part.segment.is_large, part.size, part.segment.serial, address};
  }

  size_t segment_size(const Block &block) const {
    constexpr size_t MIB = 1 << 20;
    if (!caches()) return block.size();
    if (block.is_large() && block.size() < 10 * MIB) return 20 * MIB;
    return (block.size() + 2 * MIB - 1) / (2 * MIB) * (2 * MIB);
  }

  void *allocate(size_t size) {
    // A capture forbids `cudaMalloc` in its usual mode, although the graph does not record it.
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    void *pointer = nullptr;
    if (caches()) {
      pointer = allocator_->raw_alloc(size);
    } else if (const cudaError_t error = cudaMalloc(&pointer, size); error != cudaErrorMemoryAllocation) {
      C10_CUDA_CHECK(error);
    }
    if (!pointer) cudaGetLastError();
    return pointer;
  }

  void tell(caching::TraceEntry::Action action, const Segment &segment) {
    const auto stream = reinterpret_cast<cudaStream_t>(segment.stream);
    // A tracker that throws must not lose the segment.
    without_throwing([&] {
      if (caches()) trackers_.tell({action, pool_.device(), segment.address, segment.size, stream, id_, 0});
    });
  }

  static bool has_passed(Wait &wait, bool may_wait) {
    const c10::cuda::CUDAGuard guard(wait.stream.device_index());
    const bool is_recorded = wait.event != nullptr;
    cudaError_t status = is_recorded ? cudaSuccess : cudaEventCreateWithFlags(&wait.event, cudaEventDisableTiming);
    if (!is_recorded && status == cudaSuccess) status = cudaEventRecord(wait.event, wait.stream.stream());
    if (status == cudaSuccess) status = may_wait ? cudaEventSynchronize(wait.event) : cudaEventQuery(wait.event);
    if (status != cudaSuccess) cudaGetLastError();
    if (status != cudaErrorNotReady && wait.event) cudaEventDestroy(std::exchange(wait.event, nullptr));
    return status == cudaSuccess;
  }

  std::optional<Segment> remove_idle() {
    const std::lock_guard lock(mutex_);
    for (const auto &entry : free_) {
      const auto part = parts_.find(entry.second);
      const Segment segment = part->second.segment;
      if (part->second.size == segment.size) return remove_free(part), segment;
    }
    return std::nullopt;
  }

  // The rest need the lock.

  Parts::iterator part_at(uintptr_t address) {
    const auto after = parts_.upper_bound(address);
    return after == parts_.begin() ? parts_.end() : std::prev(after);
  }

  void add_free(uintptr_t address, size_t size, const Segment &segment) {
    if (size > 0) free_[key_of(*parts_.insert({address, {size, 0, FREE, 0, segment}}).first)] = address;
  }

  void remove_free(Parts::iterator part) {
    free_.erase(key_of(*part));
    parts_.erase(part);
  }

  // Puts `block` at `address`, in the free part at `start`.
  void take(uintptr_t start, uintptr_t address, Block &block) {
    const Part whole = parts_.at(start);
    const size_t left = start + whole.size - address, size = splits_ ? block.size() : left;
    remove_free(parts_.find(start));
    add_free(start, address - start, whole.segment);
    add_free(address + size, left - size, whole.segment);
    parts_.insert({address, {size, block.requested, LIVE, 0, whole.segment}});
    block.memory = {reinterpret_cast<void *>(address), false, {}};
  }

  // Frees the part at `address`, and joins it to its free neighbours.
  void merge(uintptr_t address) {
    const Part part = parts_.at(address);
    uintptr_t start = address, end = address + part.size;
    for (const uintptr_t beside : {address - 1, address + part.size}) {
      const auto other = part_at(beside);
      if (other == parts_.end() || other->second.state != FREE || other->second.segment.serial != part.segment.serial) {
        continue;
      }
      start = std::min(start, other->first);
      end = std::max(end, other->first + other->second.size);
      remove_free(other);
    }
    parts_.erase(address);
    add_free(start, end - start, part.segment);
  }

  Pool &pool_;
  Trackers &trackers_;
  const c10::MempoolId_t id_;
  const std::shared_ptr<caching::CUDAAllocator> allocator_;
  std::atomic<bool> splits_{true};
  std::mutex mutex_;
  // They tile the segments.
  Parts parts_;
  // The address of each free part, in the order of preference.
  std::map<Key, uintptr_t> free_;
  std::vector<Wait> waits_;
  int segments_made_ = 0;
};

}  // namespace ebbpool_torch

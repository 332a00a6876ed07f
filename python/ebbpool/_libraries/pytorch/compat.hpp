// Every difference between PyTorch's releases, from 2.9 on. The other files are written for the newest.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#if __has_include(<torch/headeronly/version.h>)
#include <torch/headeronly/version.h>
#else
#include <torch/csrc/api/include/torch/version.h>
#endif

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#define EBBPOOL_TORCH_SINCE(major, minor) (TORCH_VERSION_MAJOR * 1000 + TORCH_VERSION_MINOR >= (major) * 1000 + (minor))

namespace ebbpool_torch {

namespace caching = c10::cuda::CUDACachingAllocator;

namespace compat {

// The option `per_process_memory_fraction`. The first use of any option makes PyTorch parse its variables.
inline double configured_fraction() {
#if EBBPOOL_TORCH_SINCE(2, 10)
  return caching::CUDAAllocatorConfig::per_process_memory_fraction();
#else
  return 1;
#endif
}

// What torch.cuda.memory._set_allocator_settings calls.
#if EBBPOOL_TORCH_SINCE(2, 10)
using c10::CachingAllocator::setAllocatorSettings;
#else
using caching::setAllocatorSettings;
#endif

// Fields that older releases lack.

template <class Entry>
void set_user_metadata(Entry &entry, const std::string &metadata) {
  if constexpr (requires { entry.user_metadata_; }) entry.user_metadata_ = metadata;
}

template <class Segment>
void set_registration_counter(Segment &segment, [[maybe_unused]] int counter) {
  if constexpr (requires { segment.registration_counter; }) segment.registration_counter = counter;
}

template <class Stats>
void set_reserved_in_private_pool(Stats &stats, [[maybe_unused]] c10::MempoolId_t id,
                                  const c10::CachingAllocator::StatArray &reserved) {
  if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
    stats.reserved_bytes_by_private_pools[id] = reserved;
  }
}

// PyTorch's interface to an allocator, with the same methods left to override in every release.
class Allocator : public caching::CUDAAllocator {
 public:
#if EBBPOOL_TORCH_SINCE(2, 10)
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(c10::DeviceIndex) final { return {}; }
#else
  virtual void setNoSplit(c10::DeviceIndex, c10::MempoolId_t) = 0;
  virtual void setUserMetadata(const std::string &) = 0;
  virtual std::string getUserMetadata() = 0;
#endif

  virtual caching::SnapshotInfo snapshot_for(const void *caller, c10::MempoolId_t, bool include_traces) = 0;

#if EBBPOOL_TORCH_SINCE(2, 11)
  [[gnu::noinline]] caching::SnapshotInfo snapshot(c10::MempoolId_t id, bool include_traces) final {
    return snapshot_for(__builtin_return_address(0), id, include_traces);
  }
#else
  [[gnu::noinline]] caching::SnapshotInfo snapshot(c10::MempoolId_t id) final {
    return snapshot_for(__builtin_return_address(0), id, true);
  }

  virtual void recordHistory(bool, caching::CreateContextFn, size_t, caching::RecordContext, bool,
                             const std::vector<std::string> &skip_actions) = 0;
  void recordHistory(bool enabled, caching::CreateContextFn recorder, size_t entries, caching::RecordContext when,
                     bool clear) final {
    recordHistory(enabled, recorder, entries, when, clear, {});
  }

  virtual void createOrIncrefPool(c10::DeviceIndex, c10::MempoolId_t, std::shared_ptr<CUDAAllocator>) = 0;
  void createOrIncrefPool(c10::DeviceIndex device, c10::MempoolId_t id, CUDAAllocator *borrowed) final {
    createOrIncrefPool(device, id, std::shared_ptr<CUDAAllocator>(borrowed, [](CUDAAllocator *) {}));
  }

  virtual void setUseOnOOM(c10::DeviceIndex, c10::MempoolId_t, bool use_on_oom) = 0;
  void setUseOnOOM(c10::DeviceIndex device, c10::MempoolId_t id) final { setUseOnOOM(device, id, true); }
#endif

#if EBBPOOL_TORCH_SINCE(2, 12)
  // Only `throw_on_cudamalloc_oom` rejects a request, and it has no effect here.
  void attachOomRejectionObserver(caching::OomRejectionObserver) final {}
#else
  virtual std::shared_ptr<c10::GatheredContext> getContextForPointer(const void *) = 0;
#endif

  virtual void annotate(const void *pointer, caching::TraceEntry::Action, const std::string &metadata) = 0;

#if EBBPOOL_TORCH_SINCE(2, 14)
  bool supportsUserMetadata() final { return true; }

  void annotateMemory(const void *pointer, const std::string &metadata) final {
    annotate(pointer, caching::TraceEntry::ANNOTATE, metadata);
  }
#endif

#if EBBPOOL_TORCH_SINCE(2, 16)
  void markCaptureBegin(c10::DeviceIndex device) final { ++captures_.at(device); }
  void markCaptureEnd(c10::DeviceIndex device) final { --captures_.at(device); }

  // Eager code asks too, and the inherited method calls the driver each time.
  bool isCaptureContext(c10::DeviceIndex device) final {
    return captures_.at(device).load() != 0 && CUDAAllocator::isCaptureContext(device);
  }

 private:
  std::array<std::atomic<int>, C10_COMPILE_TIME_MAX_GPUS> captures_{};
#endif
};

}  // namespace compat
}  // namespace ebbpool_torch

#undef EBBPOOL_TORCH_SINCE

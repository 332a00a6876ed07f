// A pool as a memory resource for RMM, and so for cuDF and the rest of RAPIDS. Needs RMM's headers.
#ifndef EBBPOOL_RMM_HPP
#define EBBPOOL_RMM_HPP

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdio>
#include <rmm/error.hpp>
#include <utility>

#include "ebbpool.hpp"

// A release of RMM that has this base class wants a resource to derive from it. Later ones use CCCL's concept.
#if __has_include(<rmm/mr/device_memory_resource.hpp>)
#include <rmm/mr/device_memory_resource.hpp>
#define EBBPOOL_RMM_HAS_BASE_CLASS
#elif __has_include(<rmm/mr/device/device_memory_resource.hpp>)
#include <rmm/mr/device/device_memory_resource.hpp>
#define EBBPOOL_RMM_HAS_BASE_CLASS
#else
#include <cuda/memory_resource>
#include <cuda/stream>
#endif

namespace ebbpool {

// No part of the interface.
namespace detail {

constexpr std::size_t rmm_alignment = 256;

// What NULL means is chosen when the program is compiled, and the library cannot see that.
inline ebbpool_stream as_compiled(cudaStream_t on) noexcept {
#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
  if (on == nullptr) return cudaStreamPerThread;
#endif
  return on;
}

inline void* rmm_allocate(const pool& from, std::size_t size, std::size_t align, cudaStream_t on) {
  try {
    return align == rmm_alignment ? from.allocate(size, as_compiled(on))
                                  : from.allocate_aligned(size, align, as_compiled(on));
  } catch (const out_of_memory& lack) {
    throw rmm::out_of_memory(lack.what());
  } catch (const error& failure) {
    throw rmm::bad_alloc(failure.what());
  }
}

// RMM's frees cannot throw. The program's own mistakes are printed; the driver's errors are not, as they are normal
// while a process ends. Either way the memory stays with the pool.
inline void rmm_free(const pool& from, void* pointer, cudaStream_t on) noexcept {
  if (ebbpool_free_on(from.get(), pointer, as_compiled(on)) == EBBPOOL_INVALID_ARGUMENT) {
    std::fprintf(stderr, "ebbpool: %s\n", ebbpool_last_error());
  }
}

}  // namespace detail

// Copies share the pool, and compare equal. A request that does not fit throws rmm::out_of_memory, and any other that
// fails throws rmm::bad_alloc. Any stream will do, and those that are attached are many times faster.
#ifdef EBBPOOL_RMM_HAS_BASE_CLASS
class memory_resource final : public rmm::mr::device_memory_resource {
 public:
  explicit memory_resource(pool from = pool::get_default()) : pool_(std::move(from)) {}

 private:
  void* do_allocate(std::size_t size, rmm::cuda_stream_view on) override {
    return detail::rmm_allocate(pool_, size, detail::rmm_alignment, on.value());
  }

  void do_deallocate(void* pointer, std::size_t, rmm::cuda_stream_view on) noexcept override {
    detail::rmm_free(pool_, pointer, on.value());
  }

  bool do_is_equal(const rmm::mr::device_memory_resource& other) const noexcept override {
    const auto* ours = dynamic_cast<const memory_resource*>(&other);
    return ours != nullptr && ours->pool_ == pool_;
  }

  pool pool_;
};
#else
class memory_resource final {
 public:
  explicit memory_resource(pool from = pool::get_default()) : pool_(std::move(from)) {}

  [[nodiscard]] void* allocate(cuda::stream_ref on, std::size_t size, std::size_t align = detail::rmm_alignment) {
    return detail::rmm_allocate(pool_, size, align, on.get());
  }

  void deallocate(cuda::stream_ref on, void* pointer, std::size_t, std::size_t = detail::rmm_alignment) noexcept {
    detail::rmm_free(pool_, pointer, on.get());
  }

  // The memory is ready for any stream on return.
  [[nodiscard]] void* allocate_sync(std::size_t size, std::size_t align = detail::rmm_alignment) {
    void* pointer = detail::rmm_allocate(pool_, size, align, cudaStreamLegacy);
    if (ebbpool_stream_synchronize(pool_.get(), cudaStreamLegacy) == EBBPOOL_OK) return pointer;
    const rmm::bad_alloc failure(ebbpool_last_error());
    deallocate_sync(pointer, size, align);
    throw failure;
  }

  // All work on the memory must be over.
  void deallocate_sync(void* pointer, std::size_t, std::size_t = detail::rmm_alignment) noexcept {
    detail::rmm_free(pool_, pointer, cudaStreamLegacy);
  }

  bool operator==(const memory_resource& other) const noexcept { return pool_ == other.pool_; }
  bool operator!=(const memory_resource& other) const noexcept { return pool_ != other.pool_; }
  friend constexpr void get_property(const memory_resource&, cuda::mr::device_accessible) noexcept {}

 private:
  pool pool_;
};

static_assert(cuda::mr::resource_with<memory_resource, cuda::mr::device_accessible>);
#endif

}  // namespace ebbpool

#undef EBBPOOL_RMM_HAS_BASE_CLASS

#endif  // EBBPOOL_RMM_HPP

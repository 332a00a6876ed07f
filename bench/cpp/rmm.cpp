// RMM's pool, binning and arena resources. None of them has a call that gives memory back.
#include <rmm/aligned.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "harness.hpp"

namespace {

// With no limit it starts empty, as ebbpool does. It takes all of a limit at once, which suits it
// best, as its chunks never merge.
rmm::mr::pool_memory_resource make_pool(std::size_t limit) {
  if (limit != bench::kNoLimit) {
    return rmm::mr::pool_memory_resource{rmm::mr::cuda_memory_resource{}, limit, limit};
  }
  return rmm::mr::pool_memory_resource{rmm::mr::cuda_memory_resource{}, 0};
}

// Fixed-size bins for the powers of two from 256 KiB to 4 MiB; larger blocks go to the pool.
rmm::mr::binning_memory_resource make_binning(std::size_t limit) {
  return rmm::mr::binning_memory_resource{make_pool(limit), 18, 22};
}

// An arena cannot grow, so with no limit it gets far more than any row has live, if the device has
// that much.
rmm::mr::arena_memory_resource make_arena(std::size_t limit) {
  const auto free_mib = static_cast<std::size_t>(bench::device_free_bytes()) / bench::kMiB;
  const std::size_t ample = std::min<std::size_t>(70'000, free_mib * 9 / 10) * bench::kMiB;
  const std::size_t size = limit == bench::kNoLimit ? ample : limit;
  return rmm::mr::arena_memory_resource{rmm::mr::cuda_memory_resource{}, size};
}

template <auto make>
class Rmm {
 public:
  explicit Rmm(std::size_t limit) : resource_(make(limit)) {}

  void* allocate(std::size_t size, cudaStream_t stream) {
    return resource_.allocate(cuda::stream_ref{stream}, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

  void free(void* pointer, std::size_t size, cudaStream_t stream) {
    resource_.deallocate(cuda::stream_ref{stream}, pointer, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

 private:
  decltype(make(0)) resource_;
};

}  // namespace

int main(int argc, char** argv) {
  bench::run_program(argc, argv, [](const bench::Job& job) {
    if (job.peer == "rmm-pool") return bench::run_rows<Rmm<make_pool>>(job);
    if (job.peer == "rmm-binning") return bench::run_rows<Rmm<make_binning>>(job);
    if (job.peer == "rmm-arena") return bench::run_rows<Rmm<make_arena>>(job);
    throw std::invalid_argument(job.peer + " is not rmm-pool, rmm-binning or rmm-arena");
  });
}

// RMM's pool, binning and arena resources. None of them has a call that gives memory back.
#include <rmm/aligned.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "harness.hpp"

namespace {

// Starts empty and has no maximum, as ebbpool does.
rmm::mr::pool_memory_resource make_pool() {
  return rmm::mr::pool_memory_resource{rmm::mr::cuda_memory_resource{}, 0};
}

// Fixed-size bins for the powers of two from 256 KiB to 4 MiB; larger blocks go to the pool.
rmm::mr::binning_memory_resource make_binning() {
  return rmm::mr::binning_memory_resource{make_pool(), 18, 22};
}

// An arena cannot grow, so it gets far more than any row has live, if the device has that much.
rmm::mr::arena_memory_resource make_arena() {
  const auto free_mib = static_cast<std::size_t>(bench::device_free_bytes()) / bench::kMiB;
  const std::size_t size = std::min<std::size_t>(70'000, free_mib * 9 / 10) * bench::kMiB;
  return rmm::mr::arena_memory_resource{rmm::mr::cuda_memory_resource{}, size};
}

template <auto make>
class Rmm {
 public:
  void* allocate(std::size_t size, cudaStream_t stream) {
    return resource_.allocate(cuda::stream_ref{stream}, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

  void free(void* pointer, std::size_t size, cudaStream_t stream) {
    resource_.deallocate(cuda::stream_ref{stream}, pointer, size, rmm::CUDA_ALLOCATION_ALIGNMENT);
  }

 private:
  decltype(make()) resource_ = make();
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

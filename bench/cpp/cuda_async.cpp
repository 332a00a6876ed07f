// cudaMallocAsync, on a pool of its own that keeps its memory until it is trimmed.
#include <algorithm>
#include <limits>

#include "harness.hpp"

namespace {

class CudaAsync {
 public:
  explicit CudaAsync(std::size_t limit) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = 0;
    // It holds whole steps, so what is left of the limit beyond the last is of no use to it.
    constexpr std::size_t kStep = 32 * bench::kMiB;
    if (limit != bench::kNoLimit) properties.maxSize = std::max(limit / kStep * kStep, kStep);
    bench::check(cudaMemPoolCreate(&pool_, &properties), "cudaMemPoolCreate");
    // With the default threshold of 0, every synchronize would empty the pool.
    auto threshold = std::numeric_limits<std::uint64_t>::max();
    bench::check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &threshold),
                 "cudaMemPoolSetAttribute");
  }

  CudaAsync(const CudaAsync&) = delete;
  CudaAsync& operator=(const CudaAsync&) = delete;

  // The harness checks that the memory came back.
  ~CudaAsync() {
    cudaMemPoolTrimTo(pool_, 0);
    cudaMemPoolDestroy(pool_);
  }

  void* allocate(std::size_t size, cudaStream_t stream) {
    void* pointer = nullptr;
    const cudaError_t status = cudaMallocFromPoolAsync(&pointer, size, pool_, stream);
    if (status == cudaErrorMemoryAllocation) [[unlikely]] {
      cudaGetLastError();
      throw std::bad_alloc();
    }
    bench::check(status, "cudaMallocFromPoolAsync");
    return pointer;
  }

  void free(void* pointer, std::size_t, cudaStream_t stream) {
    bench::check(cudaFreeAsync(pointer, stream), "cudaFreeAsync");
  }

  void release() { bench::check(cudaMemPoolTrimTo(pool_, 0), "cudaMemPoolTrimTo"); }

 private:
  cudaMemPool_t pool_ = nullptr;
};

}  // namespace

int main(int argc, char** argv) { bench::run_program(argc, argv, bench::run_rows<CudaAsync>); }

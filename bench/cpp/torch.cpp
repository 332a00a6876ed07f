// PyTorch's caching allocator, through its raw C++ calls: no tensors and no Python.
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <cstring>

#include "harness.hpp"

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

// There is one allocator in a process, so a fresh one is that one with its cache emptied.
class Torch {
 public:
  explicit Torch(std::size_t limit) : limited_(limit != bench::kNoLimit) {
    if (!limited_) return;
    std::size_t free = 0;
    std::size_t total = 0;
    bench::check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
    // A little more, so that rounding does not cost it the last page.
    caching::setMemoryFraction(std::min(1.0, (limit + 1024.0) / total), 0);
  }

  ~Torch() {
    release();
    if (limited_) caching::setMemoryFraction(1.0, 0);
  }

  void* allocate(std::size_t size, cudaStream_t stream) {
    try {
      return caching::raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError&) {
      throw std::bad_alloc();
    } catch (const c10::Error& error) {
      // It asks NVML for the words of its out-of-memory message, which some containers refuse.
      if (limited_ && std::strstr(error.what_without_backtrace(), "NVML")) throw std::bad_alloc();
      throw;
    }
  }

  void free(void* pointer, std::size_t, cudaStream_t) { caching::raw_delete(pointer); }

  void release() { caching::emptyCache(); }

 private:
  bool limited_;
};

}  // namespace

int main(int argc, char** argv) {
  bench::run_program(argc, argv, [](const bench::Job& job) {
    caching::init(1);
    using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
    if (Config::use_expandable_segments() != (job.peer == "torch-expandable")) {
      throw std::invalid_argument("expandable_segments in PYTORCH_ALLOC_CONF is wrong for " +
                                  job.peer);
    }
    bench::run_rows<Torch>(job);
  });
}

// PyTorch's caching allocator, through its raw C++ calls: no tensors and no Python.
#include <c10/core/AllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include "harness.hpp"

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

// There is one allocator in a process, so a fresh one is that one with its cache emptied.
class Torch {
 public:
  ~Torch() { release(); }

  void* allocate(std::size_t size, cudaStream_t stream) {
    try {
      return caching::raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError&) {
      throw std::bad_alloc();
    }
  }

  void free(void* pointer, std::size_t, cudaStream_t) { caching::raw_delete(pointer); }

  void release() { caching::emptyCache(); }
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

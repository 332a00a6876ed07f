// Plain CUDA, with the runtime linked statically. The argument names the step.
#include <thrust/device_vector.h>
#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cstdint>

#include "rounds.hpp"

constexpr size_t MIB = 1 << 20;

__global__ void nothing() {}

void keep_everything() {
  cudaMemPool_t pool;
  uint64_t threshold = UINT64_MAX;
  check(cudaDeviceGetDefaultMemPool(&pool, 0));
  check(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &threshold));
}

int allocate_and_free(size_t size, cudaStream_t stream) {
  void* block;
  check(cudaMallocAsync(&block, size, stream));
  check(cudaFreeAsync(block, stream));
  return 0;
}

int main(int, char** arguments) {
  const std::string step = arguments[1];
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  if (step == "async" || step == "default-stream" || step == "per-thread") {
    keep_everything();
    const cudaStream_t on = step == "async" ? stream : step == "per-thread" ? cudaStreamPerThread : nullptr;
    return serve_rounds(30'000, [&] { return allocate_and_free(MIB, on); });
  }
  if (step == "async-sync") {
    return serve_rounds(200, [&] { return allocate_and_free(64 * MIB, stream), check(cudaStreamSynchronize(stream)), 0; });
  }
  if (step == "malloc") {
    return serve_rounds(200, [] {
      void* block;
      return check(cudaMalloc(&block, 64 * MIB)), check(cudaFree(block)), 0;
    });
  }
  if (step == "thrust") {
    return serve_rounds(100, [] {
      thrust::device_vector<int> numbers(1 << 20);
      thrust::sequence(numbers.rbegin(), numbers.rend());
      thrust::sort(numbers.begin(), numbers.end());
      return int{numbers.back()};
    });
  }
  allocate_and_free(MIB, stream);
  return serve_rounds(10'000, [&] { return nothing<<<1, 1, 0, stream>>>(), 0; });
}

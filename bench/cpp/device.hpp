// What the harness itself asks of the GPU: streams, and the driver's figure for memory in use.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace bench {

constexpr std::size_t kMiB = std::size_t{1} << 20;

inline void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) [[unlikely]] {
    throw std::runtime_error(std::string(call) + ": " + cudaGetErrorString(status));
  }
}

// Also makes its context current on this thread.
inline void use_device() { check(cudaSetDevice(0), "cudaSetDevice"); }

inline std::int64_t device_free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "cudaMemGetInfo");
  return static_cast<std::int64_t>(free);
}

inline void synchronize() { check(cudaDeviceSynchronize(), "cudaDeviceSynchronize"); }

// The device memory taken since this was made.
class HeldGauge {
 public:
  std::int64_t bytes() const { return free_at_start_ - device_free_bytes(); }

 private:
  std::int64_t free_at_start_ = device_free_bytes();
};

// Streams serve one row after another, and live as long as the process.
inline void ensure_streams(std::vector<cudaStream_t>& streams, std::size_t count) {
  while (streams.size() < count) {
    cudaStream_t stream = nullptr;
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreateWithFlags");
    streams.push_back(stream);
  }
}

}  // namespace bench

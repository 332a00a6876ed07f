// The few CUDA calls that the harness makes, on a device that is only a counter.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorNotReady };
constexpr unsigned cudaStreamNonBlocking = 1;

inline std::atomic<std::size_t> device_used_bytes = 0;
// What has been set since the last synchronize. Until then, every stream is busy with it.
inline std::atomic<std::size_t> device_queued_bytes = 0;

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetLastError() { return cudaSuccess; }
inline cudaError_t cudaMalloc(void**, std::size_t) { return cudaSuccess; }
inline cudaError_t cudaFree(void*) { return cudaSuccess; }

inline cudaError_t cudaDeviceSynchronize() {
  device_queued_bytes = 0;
  return cudaSuccess;
}

inline cudaError_t cudaMemsetAsync(void*, int, std::size_t bytes, cudaStream_t) {
  device_queued_bytes += bytes;
  return cudaSuccess;
}

inline cudaError_t cudaStreamQuery(cudaStream_t) {
  return device_queued_bytes > 0 ? cudaErrorNotReady : cudaSuccess;
}

inline cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = std::size_t{1} << 40;
  *free = *total - device_used_bytes;
  return cudaSuccess;
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  static std::uintptr_t count = 2;  // The values up to this are default streams.
  *stream = reinterpret_cast<cudaStream_t>(++count);
  return cudaSuccess;
}

// Memory that is used from another device, or from another process through a legacy handle.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <dlfcn.h>

#include <memory>
#include <string>

#include "ledger.hpp"
#include "pool.hpp"

namespace ebbpool_torch {

// The pool grants access to its pages. The runtime grants it to chunks, and to memory that is not the pool's.
inline void share_with_device(Pool &pool, c10::DeviceIndex peer) {
  check(ebbpool_share_with(pool.get(), peer), "give another device access");
  const c10::cuda::CUDAGuard guard(peer);
  const cudaError_t error = cudaDeviceEnablePeerAccess(pool.device(), 0);
  if (error == cudaErrorPeerAccessAlreadyEnabled) {
    cudaGetLastError();
    return;
  }
  C10_CUDA_CHECK(error);
}

// The runtime has no call for this, and the driver's library is not there to link to on every machine.
inline char *start_of_chunk(void *pointer) {
  static void *const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void *const symbol = driver ? dlsym(driver, "cuMemGetAddressRange_v2") : nullptr;
  TORCH_CHECK(symbol, "ebbpool could not find cuMemGetAddressRange in libcuda.so.1");
  CUdeviceptr start = 0;
  size_t size = 0;
  const CUresult result =
      reinterpret_cast<decltype(&cuMemGetAddressRange)>(symbol)(&start, &size, reinterpret_cast<CUdeviceptr>(pointer));
  TORCH_CHECK(result == CUDA_SUCCESS, "cuMemGetAddressRange failed for ", pointer, " with error ", int{result});
  return reinterpret_cast<char *>(start);
}

// A bare legacy handle, which a process that does not use ebbpool can open too.
inline c10::cuda::CUDACachingAllocator::ShareableHandle share_with_process(Pool &pool, const Block &block) {
  void *const pointer = block.pointer();
  constexpr const char *ADVICE = "set EBBPOOL_LEGACY_IPC=1 in the process that sends it, or send tensor.cpu()";
  TORCH_CHECK(block.source.custom || pool.stats().chunked,
              "ebbpool shares pages only through Python's UntypedStorage._share_cuda_: ", ADVICE);
  const c10::cuda::CUDAGuard guard(pool.device());
  // A queue pickles on a thread of its own, which has no context yet.
  device_free_bytes();
  char *const start = start_of_chunk(pointer);
  cudaIpcMemHandle_t handle{};
  if (cudaIpcGetMemHandle(&handle, start) != cudaSuccess) {
    TORCH_CHECK(false, "cannot share a CUDA tensor (", cudaGetErrorString(cudaGetLastError()), "): ", ADVICE);
  }
  return {static_cast<char *>(pointer) - start, std::string(handle.reserved, sizeof handle.reserved)};
}

// For `backend:cudaMallocAsync`, under which PyTorch opens no handle. The driver counts the openings of one.
inline std::shared_ptr<void> open_from_process(const std::string &sent) {
  cudaIpcMemHandle_t handle{};
  constexpr size_t SIZE = sizeof handle.reserved;
  // The native allocator puts two bytes before a legacy handle: its version, and the kind.
  TORCH_CHECK(sent.size() == SIZE || (sent.size() == SIZE + 2 && sent[1] == 'c'),
              "only PyTorch's native backend can open this tensor: remove backend:cudaMallocAsync from the allocator's ",
              "options here, or expandable_segments:True in the process that sends it");
  sent.copy(handle.reserved, SIZE, sent.size() - SIZE);
  const c10::DeviceIndex device = c10::cuda::current_device();
  void *pointer = nullptr;
  C10_CUDA_CHECK(cudaIpcOpenMemHandle(&pointer, handle, cudaIpcMemLazyEnablePeerAccess));
  const auto close = [device](void *opened) {
    without_throwing([&] {
      const c10::cuda::CUDAGuard guard(device);
      C10_CUDA_CHECK(cudaIpcCloseMemHandle(opened));
    });
  };
  return {pointer, close};
}

}  // namespace ebbpool_torch

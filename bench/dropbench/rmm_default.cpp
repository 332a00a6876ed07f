// RMM's default resource, which is `cudaMalloc` and `cudaFree`.
#include <rmm/aligned.hpp>
#include <rmm/mr/per_device_resource.hpp>

#include "rounds.hpp"

int main() {
  auto resource = rmm::mr::get_current_device_resource_ref();
  const cuda::stream_ref stream{cudaStream_t{}};
  return serve_rounds(200, [&] {
    const size_t size = 64 << 20, align = rmm::CUDA_ALLOCATION_ALIGNMENT;
    return resource.deallocate(stream, resource.allocate(stream, size, align), size, align), 0;
  });
}

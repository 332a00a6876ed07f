// Allocates as a C++ library such as libcudf does.

#include <rmm/mr/per_device_resource.hpp>

extern "C" void* allocate(std::size_t size) {
  auto resource = rmm::mr::get_per_device_resource_ref(rmm::cuda_device_id{0});
  return resource.allocate(cuda::stream_ref{cudaStream_t{}}, size, 256);
}

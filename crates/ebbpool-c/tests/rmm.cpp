// The memory resource, against RMM itself. RMM's containers call the CUDA runtime, so they need a GPU.
#include <ebbpool_rmm.hpp>
#include <rmm/cuda_stream.hpp>
#include <rmm/device_buffer.hpp>
#include <rmm/device_uvector.hpp>
#include <rmm/mr/per_device_resource.hpp>
#include <rmm/mr/statistics_resource_adaptor.hpp>

#include "check.hpp"

TEST(rmm_allocates_through_a_reference_and_an_adaptor) {
  const auto pool = ebbpool::pool::create({"limit=64MiB"});
  const ebbpool::stream owner(pool);
  const cuda::stream_ref stream{static_cast<cudaStream_t>(owner.get())};
  ebbpool::memory_resource resource(pool);
  rmm::mr::statistics_resource_adaptor counted(resource);
  rmm::device_async_resource_ref reference(counted);
  void* pointer = reference.allocate(stream, 1000, 256);
  CHECK(pool.stats().live_bytes == 1000 && counted.get_bytes_counter().value == 1000);
  reference.deallocate(stream, pointer, 1000, 256);
  pointer = resource.allocate_sync(10, 8192);
  CHECK(reinterpret_cast<std::uintptr_t>(pointer) % 8192 == 0 && pool.stats().live_bytes == 10);
  resource.deallocate_sync(pointer, 10, 8192);
  CHECK(throws<rmm::out_of_memory>([&] { pointer = reference.allocate(stream, 65 * MiB, 256); }));
  CHECK(throws<rmm::bad_alloc>([&] { pointer = resource.allocate(stream, 1, 3); }));
  CHECK(pool.stats().live_bytes == 0);
  CHECK(resource == ebbpool::memory_resource(pool) && resource != ebbpool::memory_resource());
}

TEST(rmm_containers_live_in_the_pool) {
  const auto pool = ebbpool::pool::create({"limit=64MiB"});
  if (!on_gpu(pool.get())) {
    std::puts("skipped: RMM's containers need a GPU");
    return;
  }
  rmm::mr::set_current_device_resource(ebbpool::memory_resource(pool));
  for (const bool attach : {false, true}) {
    const rmm::cuda_stream stream;
    auto attached = ebbpool::stream::attach(pool, attach ? stream.value() : nullptr);
    rmm::device_uvector<int> numbers(1000, stream);
    const int answer = 42;
    numbers.set_element_async(999, answer, stream);
    numbers.resize(MiB, stream);
    CHECK(numbers.element(999, stream) == answer && pool.stats().live_bytes == MiB * sizeof(int));

    const rmm::device_buffer text("ebb", 4, stream, ebbpool::memory_resource(pool));
    const rmm::device_buffer copy(text, stream), empty(0, stream);
    char seen[4] = {};
    CHECK(cudaMemcpyAsync(seen, copy.data(), 4, cudaMemcpyDefault, stream.value()) == cudaSuccess);
    stream.synchronize();
    CHECK(std::string(seen) == "ebb");
    CHECK(throws<rmm::out_of_memory>([&] { rmm::device_buffer(65 * MiB, stream); }));
  }
  CHECK(pool.trim().held_bytes == 0);
  rmm::mr::reset_current_device_resource();
}

int main(int argc, char** argv) { return run_tests(argc, argv); }

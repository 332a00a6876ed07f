// A device's default pool as the C++ resource inside one of RMM's Python objects. It never takes the GIL.
//
// It stands in for `cudaMalloc` and `cudaFree`, which are RMM's default. So a new block has no unfinished work, and a
// free covers every stream, even if the buffer's own is gone.

#include <ebbpool.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cuda/memory_resource>
#include <memory>
#include <optional>
#include <rmm/aligned.hpp>
#include <rmm/error.hpp>
#include <rmm/resource_ref.hpp>

extern "C" void ebbpool_python_adopt(const ebbpool_pool* pool);

namespace {

void check(ebbpool_status status) {
  if (status == EBBPOOL_OUT_OF_MEMORY) throw rmm::out_of_memory(ebbpool_last_error());
  if (status != EBBPOOL_OK) throw rmm::bad_alloc(ebbpool_last_error());
}

// It opens the pool at its first allocation, as that starts CUDA, and keeps it to the end of the process.
class lazy_resource {
 public:
  explicit lazy_resource(std::int32_t device) : device_(device), opened_(new slot(nullptr)) {}

  void* allocate(cuda::stream_ref on, std::size_t size, std::size_t align = usual) {
    const opened& ours = open();
    void* pointer = nullptr;
    check(ebbpool_client_allocate(ours.pool, ours.client, size, align, on.get(), 0, &pointer));
    return pointer;
  }
  void* allocate_sync(std::size_t size, std::size_t align = usual) {
    return allocate(cuda::stream_ref(cudaStreamLegacy), size, align);
  }

  void deallocate(cuda::stream_ref, void* pointer, std::size_t size, std::size_t align = usual) noexcept {
    deallocate_sync(pointer, size, align);
  }
  // The program's own mistakes are printed. The driver's errors are not, as they are normal while a process ends.
  void deallocate_sync(void* pointer, std::size_t, std::size_t = usual) noexcept {
    const opened* ours = opened_->load();
    if (ours && ebbpool_client_free(ours->pool, ours->client, pointer, nullptr, 0) == EBBPOOL_INVALID_ARGUMENT) {
      std::fprintf(stderr, "ebbpool: %s\n", ebbpool_last_error());
    }
  }

  bool operator==(const lazy_resource& other) const noexcept { return opened_ == other.opened_; }
  friend constexpr void get_property(const lazy_resource&, cuda::mr::device_accessible) noexcept {}

 private:
  struct opened {
    ebbpool_pool* pool = nullptr;
    ebbpool_client client = 0;
    ~opened() { ebbpool_pool_release(pool); }
  };
  using slot = std::atomic<const opened*>;
  static constexpr std::size_t usual = rmm::CUDA_ALLOCATION_ALIGNMENT;

  const opened& open() {
    const opened* known = opened_->load();
    if (known != nullptr) return *known;
    auto made = std::make_unique<opened>();
    check(ebbpool_default_pool(device_, &made->pool));
    check(ebbpool_client_open(made->pool, "rmm", EBBPOOL_REUSE_AFTER_DEVICE | EBBPOOL_SPARE_COLLECTIONS,
                              &made->client));
    ebbpool_python_adopt(made->pool);
    return opened_->compare_exchange_strong(known, made.get()) ? *made.release() : *known;
  }

  std::int32_t device_;
  slot* opened_;  // Shared by the copies that RMM makes, which may outlive every destructor.
};

// What Cython makes of rmm.mr.DeviceMemoryResource. RMM offers no other way to wrap a C++ resource.
struct python_resource {
  std::ptrdiff_t references;
  void* type;
  void* methods;
  std::optional<std::optional<rmm::device_async_resource_ref>> resource;
};

}  // namespace

// Fills in a new object, whose class has `size` bytes. False if that is not the class described above.
extern "C" bool ebbpool_rmm_bind(void* object, std::size_t size, int device) noexcept {
  auto* wrapper = static_cast<python_resource*>(object);
  if (size != sizeof *wrapper || wrapper->methods == nullptr || wrapper->resource.has_value()) return false;
  wrapper->resource.emplace(rmm::device_async_resource_ref(*new lazy_resource(device)));
  return true;
}

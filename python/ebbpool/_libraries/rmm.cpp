// A device's default pool as the C++ resource inside one of RMM's Python objects. It never takes the GIL.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <rmm/resource_ref.hpp>

#include "ebbpool_rmm.hpp"

extern "C" void ebbpool_python_adopt(const ebbpool_pool* pool);

namespace {

// It opens the pool at its first allocation, as that starts CUDA, and keeps it to the end of the process.
class lazy_resource {
 public:
  explicit lazy_resource(std::int32_t device) : device_(device), opened_(new slot(nullptr)) {}

  void* allocate(cuda::stream_ref on, std::size_t size, std::size_t align = usual) {
    return open().allocate(on, size, align);
  }
  void* allocate_sync(std::size_t size, std::size_t align = usual) { return open().allocate_sync(size, align); }

  void deallocate(cuda::stream_ref on, void* pointer, std::size_t size, std::size_t align = usual) noexcept {
    if (auto* resource = opened_->load()) resource->deallocate(on, pointer, size, align);
  }
  void deallocate_sync(void* pointer, std::size_t size, std::size_t align = usual) noexcept {
    if (auto* resource = opened_->load()) resource->deallocate_sync(pointer, size, align);
  }

  bool operator==(const lazy_resource& other) const noexcept { return opened_ == other.opened_; }
  friend constexpr void get_property(const lazy_resource&, cuda::mr::device_accessible) noexcept {}

 private:
  using slot = std::atomic<ebbpool::memory_resource*>;
  static constexpr std::size_t usual = ebbpool::detail::rmm_alignment;

  ebbpool::memory_resource& open() {
    ebbpool::memory_resource* known = opened_->load();
    if (known != nullptr) return *known;
    ebbpool_pool* pool = nullptr;
    if (ebbpool_default_pool(device_, &pool) != EBBPOOL_OK) throw rmm::bad_alloc(ebbpool_last_error());
    ebbpool_python_adopt(pool);
    auto made = std::make_unique<ebbpool::memory_resource>(ebbpool::pool(pool));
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

// Puts the allocator in place. This is the only translation unit, as PyTorch's headers are slow to compile.

#include <cstdint>
#include <cstdio>
#include <new>

#include "allocator.hpp"

namespace ebbpool_torch {

// PyTorch ignores, with no error, an allocator whose priority is below that of its own, which varies by release. The
// lowest one that it accepts leaves others as free to replace ours as they were to replace PyTorch's.
inline bool register_for_cuda(c10::Allocator *allocator) {
  for (int priority = 0; priority <= UINT8_MAX; ++priority) {
    c10::SetAllocator(c10::kCUDA, allocator, priority);
    if (c10::GetAllocator(c10::kCUDA) == allocator) return true;
  }
  return false;
}

}  // namespace ebbpool_torch

// Gives NULL, or why it could not.
extern "C" [[gnu::visibility("default")]] const char *ebbpool_torch_install() noexcept {
  using namespace ebbpool_torch;
  caching::CUDAAllocator *const replaced = caching::get();
  if (replaced->initialized()) {
    return "PyTorch already uses another allocator: call ebbpool.install() at the top of the program, or start it "
           "with `ebbpool run`";
  }
  auto *const allocator = new (std::nothrow) Allocator(*replaced);
  if (!allocator) return "there is no host memory for ebbpool's PyTorch allocator";
  caching::allocator.store(allocator);
  if (caching::get() == allocator && register_for_cuda(allocator)) return nullptr;
  caching::allocator.store(replaced);
  return "PyTorch did not accept ebbpool's allocator";
}

// Writes a handle for another process to `answer`, and gives its length, or 0 as `export_storage` does. After a failure it
// gives -1, and `answer` says why.
extern "C" [[gnu::visibility("default")]] int ebbpool_torch_export(c10::StorageImpl *storage, char *answer,
                                                                   size_t room) noexcept {
  try {
    return static_cast<int>(ebbpool_torch::export_storage(*storage).copy(answer, room));
  } catch (const c10::Error &error) {
    std::snprintf(answer, room, "%s", error.what_without_backtrace());
  } catch (const std::exception &error) {
    std::snprintf(answer, room, "%s", error.what());
  }
  return -1;
}

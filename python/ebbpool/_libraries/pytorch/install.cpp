// Puts the allocator in place. This is the only translation unit, as PyTorch's headers are slow to compile.

#include <new>

#include "allocator.hpp"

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
  c10::SetAllocator(c10::kCUDA, allocator);
  return nullptr;
}

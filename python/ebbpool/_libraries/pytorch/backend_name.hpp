// The allocator's name, which is not the same for every caller.
//
// PyTorch parses its allocator options at their first use, and again whenever the program sets them. Each time, it
// asserts that the option `backend` is the current allocator's name. So the parser is given the name of the allocator
// that ours replaced, and all others the truth, as they choose code by it. Parsing before the install would not do:
// programs set the variables after `import torch`, and the options at any time.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <dlfcn.h>

#include <string>

namespace ebbpool_torch {

inline const void *library_of(const void *address) {
  Dl_info info{};
  return dladdr(address, &info) ? info.dli_fbase : nullptr;
}

// PyTorch's own allocators are static objects of libc10_cuda, in which only the parser asks for the name.
inline std::string backend_name(const void *caller, c10::cuda::CUDACachingAllocator::CUDAAllocator &replaced) {
  const void *const library = library_of(caller);
  return library && library == library_of(&replaced) ? replaced.name() : "ebbpool";
}

}  // namespace ebbpool_torch

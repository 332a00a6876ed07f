// How a failure reaches the program: as PyTorch's exception, or on standard error where none may be thrown.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/util/Exception.h>
#include <ebbpool.h>

#include <atomic>
#include <cstdio>
#include <exception>
#include <string>

namespace ebbpool_torch {

constexpr size_t ONE_EXBIBYTE = size_t{1} << 60;

// Programs match on how PyTorch's own message begins, and some read the size from it.
[[noreturn, gnu::cold]] inline void throw_out_of_memory(const std::string &request, const std::string &cause) {
  C10_THROW_ERROR(OutOfMemoryError, "CUDA out of memory. " + request + "ebbpool: " + cause);
}

[[gnu::cold]] inline std::string describe_request(size_t size, int device, size_t device_free, size_t device_total) {
  using c10::CachingAllocator::format_size;
  return "Tried to allocate " + (size < ONE_EXBIBYTE ? format_size(size) : "more than 1EB memory") + ". GPU " +
         std::to_string(device) + " has a total capacity of " + format_size(device_total) + " of which " +
         format_size(device_free) + " is free. ";
}

[[noreturn, gnu::cold]] inline void throw_failure(ebbpool_status status, const char *action) {
  if (status == EBBPOOL_OUT_OF_MEMORY) throw_out_of_memory("", ebbpool_last_error());
  TORCH_CHECK(false, "ebbpool could not ", action, ": ", ebbpool_last_error());
}

[[gnu::always_inline]] inline void check(ebbpool_status status, const char *action) {
  if (status != EBBPOOL_OK) throw_failure(status, action);
}

// For what destructors call. Only the first failure is told, as a fault on the device makes every later free fail.
template <class Action>
[[gnu::always_inline]] inline void without_throwing(Action action) noexcept {
  static std::atomic<bool> told{false};
  const auto tell = [](const char *message) {
    if (!told.exchange(true)) std::fprintf(stderr, "warning: %s\n", message);
  };
  try {
    action();
  } catch (const c10::Error &error) {
    tell(error.what_without_backtrace());
  } catch (const std::exception &error) {
    tell(error.what());
  }
}

}  // namespace ebbpool_torch

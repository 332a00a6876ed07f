// Times one pass and decides when to cut it short.
//
// Time in which the peer grows does not count against the cap: a peer that grows slowly may be the
// fastest once warm, and has to get that far.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

#include "device.hpp"

namespace bench {

using Clock = std::chrono::steady_clock;
using Nanos = std::chrono::nanoseconds;

// However much a peer grows, a pass ends after this many caps.
constexpr int kCeilingInCaps = 10;

class Stopwatch {
 public:
  Stopwatch(Nanos cap, const HeldGauge& held) : cap_(cap), held_(held), most_held_(held.bytes()) {}

  Nanos elapsed() const { return Clock::now() - start_; }

  // How many operations to run before asking `expired` again.
  std::size_t stride() const { return stride_; }

  bool expired() {
    const Nanos now = elapsed();
    stride_ = now - last_asked_ > kSlowStride ? kShortStride : kLongStride;
    last_asked_ = now;
    if (now - slice_start_ >= cap_ / kSlicesInCap) close_slice(now);
    return charged_ >= cap_ || now >= cap_ * kCeilingInCaps;
  }

 private:
  static constexpr int kSlicesInCap = 4;
  static constexpr std::size_t kLongStride = 256;
  // Operations that take milliseconds each would overshoot the cap on a long stride.
  static constexpr std::size_t kShortStride = 16;
  static constexpr Nanos kSlowStride = std::chrono::milliseconds(2);

  void close_slice(Nanos now) {
    const std::int64_t held = held_.bytes();
    if (held > most_held_) {
      most_held_ = held;
    } else {
      charged_ += now - slice_start_;
    }
    slice_start_ = now;
    start_ = Clock::now() - now;  // Asking the driver is not the peer's time.
  }

  Nanos cap_;
  const HeldGauge& held_;
  std::int64_t most_held_;
  std::size_t stride_ = kShortStride;
  Nanos last_asked_{};
  Nanos slice_start_{};
  Nanos charged_{};
  Clock::time_point start_ = Clock::now();  // Last, so that it starts after the rest is set up.
};

}  // namespace bench

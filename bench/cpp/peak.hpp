// The most device memory taken at any time, for peers that may give some back within a pass.
#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "device.hpp"

namespace bench {

// A thread of its own asks the driver, so that the timed loop does not have to.
class PeakGauge {
 public:
  ~PeakGauge() {
    done_ = true;
    sampler_.join();
  }

  std::int64_t bytes() const { return std::max(most_.load(), held_.bytes()); }

 private:
  static constexpr auto kPeriod = std::chrono::milliseconds(2);

  void sample() {
    try {
      use_device();
      for (; !done_; std::this_thread::sleep_for(kPeriod)) most_ = bytes();
    } catch (const std::runtime_error&) {
      // A device that has failed fails the next `bytes` too, on a thread that can report it.
    }
  }

  HeldGauge held_;
  std::atomic<std::int64_t> most_ = 0;
  std::atomic<bool> done_ = false;
  std::thread sampler_{&PeakGauge::sample, this};  // Last, as it uses the rest at once.
};

}  // namespace bench

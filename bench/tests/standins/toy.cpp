// A peer for the real harness. It keeps its peak on each stream, and some sizes make it misbehave.
#include <map>
#include <mutex>
#include <thread>

#include "harness.hpp"

namespace {

// The same numbers are in test_harness.py.
enum Size : std::size_t {
  kOutOfMemory = 1,
  kCrash,
  kHang,
  kLeak,
  kSlow,
  kSlowToGrow,
  kSlowToFree,
  kIgnoreLimit,
  kSpike,
};

void pause_ms(int ms) { std::this_thread::sleep_for(std::chrono::milliseconds(ms)); }

class Toy {
 public:
  explicit Toy(std::size_t limit) : limit_(limit) {}

  ~Toy() { device_used_bytes -= held(); }

  void* allocate(std::size_t size, cudaStream_t stream) {
    if (size == kOutOfMemory) throw std::bad_alloc();
    if (size == kCrash) throw std::runtime_error("the toy broke");
    if (size == kHang) pause_ms(60'000);
    if (size == kLeak) device_used_bytes += 1024 * bench::kMiB;
    if (size == kSlow) pause_ms(1);
    if (size == kSpike) {
      device_used_bytes += 1024 * bench::kMiB;
      pause_ms(200);
      device_used_bytes -= 1024 * bench::kMiB;
    }
    const std::lock_guard lock(mutex_);
    if (size == kIgnoreLimit) limit_ = bench::kNoLimit;
    Arena& arena = arenas_[stream];
    if (arena.live + size > arena.held) {
      const std::size_t growth = arena.live + size - arena.held;
      if (limit_ != bench::kNoLimit && held() + growth > limit_) throw std::bad_alloc();
      if (size == kSlowToGrow) pause_ms(1);
      device_used_bytes += growth;
      arena.held += growth;
    }
    arena.live += size;
    return reinterpret_cast<void*>(++next_address_);
  }

  void free(void*, std::size_t size, cudaStream_t stream) {
    if (size == kSlowToFree) pause_ms(20);
    const std::lock_guard lock(mutex_);
    arenas_[stream].live -= size;
  }

  void release() {
    for (auto& [stream, arena] : arenas_) {
      device_used_bytes -= arena.held - arena.live;
      arena.held = arena.live;
    }
  }

 private:
  struct Arena {
    std::size_t live = 0;
    std::size_t held = 0;
  };

  std::size_t held() const {
    std::size_t bytes = 0;
    for (const auto& [stream, arena] : arenas_) bytes += arena.held;
    return bytes;
  }

  std::size_t limit_;
  std::mutex mutex_;
  std::map<cudaStream_t, Arena> arenas_;
  std::uintptr_t next_address_ = 0;
};

}  // namespace

int main(int argc, char** argv) { bench::run_program(argc, argv, bench::run_rows<Toy>); }

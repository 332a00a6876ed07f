// A peer for the real harness. It keeps its peak on each stream, and some sizes make it misbehave.
#include <map>
#include <thread>

#include "harness.hpp"

namespace {

// The same numbers are in test_harness.py.
enum Size : std::size_t { kOutOfMemory = 1, kCrash, kHang, kLeak, kSlow, kSlowToGrow, kSlowToFree };

void pause_ms(int ms) { std::this_thread::sleep_for(std::chrono::milliseconds(ms)); }

class Toy {
 public:
  ~Toy() {
    for (const auto& [stream, arena] : arenas_) device_used_bytes -= arena.held;
  }

  void* allocate(std::size_t size, cudaStream_t stream) {
    if (size == kOutOfMemory) throw std::bad_alloc();
    if (size == kCrash) throw std::runtime_error("the toy broke");
    if (size == kHang) pause_ms(60'000);
    if (size == kLeak) device_used_bytes += 1024 * bench::kMiB;
    if (size == kSlow) pause_ms(1);
    Arena& arena = arenas_[stream];
    arena.live += size;
    if (arena.live > arena.held) {
      if (size == kSlowToGrow) pause_ms(1);
      device_used_bytes += arena.live - arena.held;
      arena.held = arena.live;
    }
    return reinterpret_cast<void*>(++next_address_);
  }

  void free(void*, std::size_t size, cudaStream_t stream) {
    if (size == kSlowToFree) pause_ms(20);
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

  std::map<cudaStream_t, Arena> arenas_;
  std::uintptr_t next_address_ = 0;
};

}  // namespace

int main(int argc, char** argv) { bench::run_program(argc, argv, bench::run_rows<Toy>); }

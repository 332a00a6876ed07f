// The timed loop. A peer is a template argument, so the harness adds no indirect call.
#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "device.hpp"
#include "input.hpp"
#include "stopwatch.hpp"

namespace bench {

struct Pass {
  std::size_t ops;  // Fewer than were asked for if the cap cut it.
  Nanos time;
};

template <class Peer>
class Replayer {
 public:
  Replayer(Peer& peer, std::size_t slots, std::span<const cudaStream_t> streams)
      : peer_(peer), blocks_(slots), streams_(streams) {}

  Pass run(std::span<const Op> ops, Nanos cap, const HeldGauge& held) {
    Stopwatch watch(cap, held);
    std::size_t done = 0;
    do {
      const auto stride = ops.subspan(done, std::min(watch.stride(), ops.size() - done));
      apply(stride);
      done += stride.size();
    } while (done < ops.size() && !watch.expired());
    return {done, watch.elapsed()};
  }

  // As `run`, but all the time counts, and the driver is not asked anything.
  Pass run_within(std::span<const Op> ops, Nanos patience) {
    constexpr std::size_t kStride = 256;
    const auto start = Clock::now();
    Pass pass{};
    while (pass.ops < ops.size() && pass.time < patience) {
      const auto stride = ops.subspan(pass.ops, std::min(kStride, ops.size() - pass.ops));
      apply(stride);
      pass = {pass.ops + stride.size(), Clock::now() - start};
    }
    return pass;
  }

  void apply(std::span<const Op> ops) {
    for (const Op& op : ops) apply_one(op);
  }

  // Frees every live block. Returns false if it gave up, after which nothing more can be run.
  [[nodiscard]] bool free_leftovers(Nanos patience) {
    // In address order, because any other makes a linear free list take quadratic time.
    std::ranges::sort(blocks_, std::less{}, &Block::pointer);
    const auto deadline = Clock::now() + patience;
    for (Block& block : blocks_) {
      if (block.pointer == nullptr) continue;
      if (Clock::now() > deadline) return false;
      peer_.free(block.pointer, block.size, block.stream);
      block.pointer = nullptr;
    }
    synchronize();
    return true;
  }

 private:
  struct Block {
    void* pointer = nullptr;
    std::size_t size = 0;
    cudaStream_t stream = nullptr;
  };

  [[gnu::always_inline]] void apply_one(const Op& op) {
    Block& block = blocks_[op.slot];
    const cudaStream_t stream = streams_[op.stream];
    if (op.size != 0) {
      block = {peer_.allocate(op.size, stream), op.size, stream};
    } else {
      peer_.free(block.pointer, block.size, stream);
      block.pointer = nullptr;
    }
  }

  Peer& peer_;
  std::vector<Block> blocks_;
  std::span<const cudaStream_t> streams_;
};

}  // namespace bench

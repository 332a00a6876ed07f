// The mode `busy`: passes with work queued on the streams, each timed until the device is done.
//
// Its numbers are how many passes of one length the file holds, each of which frees all that it
// allocates, and the most MiB to set in a block, or 0 for all of it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <new>
#include <span>
#include <stdexcept>

#include "peak.hpp"
#include "row.hpp"

namespace bench {

inline void queue_set(void* pointer, std::size_t bytes, cudaStream_t stream) {
  check(cudaMemsetAsync(pointer, 0, bytes, stream), "cudaMemsetAsync");
}

// A peer whose large blocks are set as soon as they are allocated.
template <class Peer>
class Busy {
 public:
  Busy(Peer& peer, std::size_t most_bytes) : peer_(peer), most_bytes_(most_bytes) {}

  void* allocate(std::size_t size, cudaStream_t stream) {
    void* pointer = peer_.allocate(size, stream);
    if (size >= kMiB) {
      if (sets_++ % kSetsToALook == 0) look_at(stream);
      // An odd length could take a second launch.
      const std::size_t bytes = std::min(size, most_bytes_) / 256 * 256;
      queue_set(pointer, bytes, stream);
      set_bytes_ += bytes;
    }
    return pointer;
  }

  void free(void* pointer, std::size_t size, cudaStream_t stream) {
    peer_.free(pointer, size, stream);
  }

  void report() const {
    Event("figures")
        .number("set_bytes", set_bytes_)
        .number("looks", looks_)
        .number("busy_looks", busy_looks_)
        .send();
  }

 private:
  static constexpr std::size_t kSetsToALook = 64;

  // Shows whether the work is enough to keep the device behind the host.
  void look_at(cudaStream_t stream) {
    ++looks_;
    const cudaError_t status = cudaStreamQuery(stream);
    if (status != cudaErrorNotReady) return check(status, "cudaStreamQuery");
    ++busy_looks_;
    cudaGetLastError();  // Or a peer that checks it would take this for its own.
  }

  Peer& peer_;
  std::size_t most_bytes_;
  std::size_t sets_ = 0;
  std::size_t set_bytes_ = 0;
  std::size_t looks_ = 0;
  std::size_t busy_looks_ = 0;
};

// Whatever memory and time the driver takes for a stream's first work is not the peer's.
inline void prime(std::span<const cudaStream_t> streams) {
  constexpr std::size_t kBytes = 64 * kMiB;
  void* scratch = nullptr;
  check(cudaMalloc(&scratch, kBytes), "cudaMalloc");
  for (const cudaStream_t stream : streams) queue_set(scratch, kBytes, stream);
  synchronize();
  check(cudaFree(scratch), "cudaFree");
}

template <class Peer>
void run_busy(const Row& row) {
  const std::span<const Op> ops = row.input.ops;
  const std::size_t passes = row.numbers.at(0);
  const std::size_t most_mib = row.numbers.at(1);
  if (passes == 0 || ops.size() % passes != 0) {
    throw std::invalid_argument("the operations do not divide into that many passes");
  }
  const std::size_t length = ops.size() / passes;
  report_input(length, row.input.peak_live_bytes);
  prime(row.own_streams());

  const PeakGauge peak;
  Peer peer(kNoLimit);
  introduce(peer, row.own_streams());
  Busy<Peer> busy(peer, most_mib == 0 ? std::numeric_limits<std::size_t>::max() : most_mib * kMiB);
  Replayer<Busy<Peer>> replayer(busy, row.input.slots, row.streams);
  try {
    for (std::size_t first = 0; first < ops.size(); first += length) {
      const auto start = Clock::now();
      const Pass queued = replayer.run_within(ops.subspan(first, length), row.patience());
      if (queued.ops < length) give_up_on_time();
      synchronize();
      const Nanos time = Clock::now() - start;
      report_pass({length, time}, peak.bytes());
    }
    busy.report();
  } catch (const std::bad_alloc& error) {
    report_failure("out of memory", error.what());
  }
  Event("end").send();
  if (!replayer.free_leftovers(row.cap * 2)) leave(EXIT_SUCCESS);
}

}  // namespace bench

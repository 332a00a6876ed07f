// The modes `attached`, `raw` and `shared`: threads in one peer, measured as `ebbpool bench` does.
//
// The number is that of the threads. Each repeats the input, which frees all that it allocates.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <future>
#include <latch>
#include <span>
#include <stdexcept>
#include <vector>

#include "row.hpp"

namespace bench {

// A stream for each thread, attached or not, or one attached stream for all.
enum class Streams { kAttached, kRaw, kShared };

constexpr int kMostWarmUpRounds = 5;
constexpr int kRounds = 3;
constexpr Nanos kRound = std::chrono::milliseconds(100);

// A peer that has not been told of its streams.
template <class Peer>
struct Unattached {
  void* allocate(std::size_t size, cudaStream_t stream) { return peer.allocate(size, stream); }

  void free(void* pointer, std::size_t, cudaStream_t stream) {
    peer.free_unattached(pointer, stream);
  }

  Peer& peer;
};

// What one thread did, or all of them.
struct Stint {
  std::size_t ops;
  Clock::time_point start;
  Clock::time_point end;
};

template <class Peer>
Stint work(Peer& peer, const Input& input, cudaStream_t stream, std::latch& ready) {
  Replayer<Peer> replayer(peer, input.slots, {&stream, 1});
  // Before anything that can fail, or the other threads would wait for ever.
  ready.arrive_and_wait();
  use_device();
  Stint stint{0, Clock::now(), {}};
  do {
    replayer.apply(input.ops);
    stint.ops += input.ops.size();
    stint.end = Clock::now();
  } while (stint.end - stint.start < kRound);
  return stint;
}

// From the first thread's start to the last one's end. Each of `streams` gets a thread.
template <class Peer>
Stint run_round(Peer& peer, const Input& input, std::span<const cudaStream_t> streams) {
  std::latch ready(static_cast<std::ptrdiff_t>(streams.size()));
  std::vector<std::future<Stint>> workers;
  for (const cudaStream_t stream : streams) {
    const auto task = [&, stream] { return work(peer, input, stream, ready); };
    workers.push_back(std::async(std::launch::async, task));
  }
  Stint all{0, Clock::time_point::max(), Clock::time_point::min()};
  for (std::future<Stint>& worker : workers) {
    const Stint one = worker.get();
    all = {all.ops + one.ops, std::min(all.start, one.start), std::max(all.end, one.end)};
  }
  synchronize();
  return all;
}

template <class Peer>
void measure_rounds(Peer& peer, const Input& input, std::span<const cudaStream_t> streams) {
  for (int i = 0; i < kMostWarmUpRounds; ++i) {
    const HeldGauge growth;
    run_round(peer, input, streams);
    Event("warming").send();
    if (i > 0 && growth.bytes() <= 0) break;
  }
  for (int i = 0; i < kRounds; ++i) {
    const Stint all = run_round(peer, input, streams);
    const Nanos time = all.end - all.start;
    Event("round").number("ops", all.ops).number("ns", time.count()).send();
  }
  Event("end").send();
}

template <class Peer>
void run_threads(const Row& row, Streams kind) {
  const std::size_t threads = row.numbers.at(0);
  if (threads == 0 || row.input.streams != 1 || row.input.end_live_bytes != 0) {
    throw std::invalid_argument("threads need an input on one stream that leaves nothing live");
  }
  ensure_streams(row.streams, threads);
  std::vector<cudaStream_t> streams(row.streams.begin(), row.streams.begin() + threads);
  if (kind == Streams::kShared) streams.assign(threads, row.streams.front());

  Peer peer(kNoLimit);
  if constexpr (requires { &Peer::free_unattached; }) {
    Unattached<Peer> unattached{peer};
    if (kind == Streams::kRaw) return measure_rounds(unattached, row.input, streams);
  }
  introduce(peer, std::span(streams).first(kind == Streams::kShared ? 1 : threads));
  measure_rounds(peer, row.input, streams);
}

}  // namespace bench

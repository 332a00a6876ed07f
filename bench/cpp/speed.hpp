// The modes with no limit and no queued work: `speed` times passes, and `release` makes one and
// then the peer's own release call.
#pragma once

#include <algorithm>
#include <cstdint>
#include <new>
#include <span>

#include "row.hpp"

namespace bench {

template <class Peer>
void measure_speed(Replayer<Peer>& replayer, const Row& row, const HeldGauge& held) {
  const Pass first = replayer.run(row.input.ops, row.cap, held);
  std::int64_t most_held = held.bytes();
  report_pass(first, most_held);
  // Beyond the point where the first pass was cut, the peer is not warm.
  const auto warm_ops = std::span(row.input.ops).first(first.ops);
  Nanos spent{};
  for (int i = 0; i < kWarmPasses && spent < row.cap; ++i) {
    if (!replayer.free_leftovers(row.patience())) end_and_leave();
    const Pass pass = replayer.run(warm_ops, row.cap, held);
    const std::int64_t now_held = held.bytes();
    report_pass(pass, now_held);
    // A peer that still grew may do better next time, so this pass is free.
    if (now_held <= most_held) spent += pass.time;
    most_held = std::max(most_held, now_held);
  }
}

template <class Peer>
void measure_release(Peer& peer, Replayer<Peer>& replayer, const Row& row, const HeldGauge& held) {
  const Pass pass = replayer.run(row.input.ops, row.patience(), held);
  report_pass(pass, held.bytes());
  if (pass.ops < row.input.ops.size()) return;
  synchronize();
  if constexpr (requires { peer.release(); }) peer.release();
  Event("figures").number("end_held_bytes", held.bytes()).send();
}

template <class Peer>
void run_unlimited(const Row& row, bool release) {
  report_input(row.input.ops.size(), row.input.peak_live_bytes);
  const HeldGauge held;
  const auto start = Clock::now();
  Peer peer(kNoLimit);
  introduce(peer, row.own_streams());
  const Nanos setup = Clock::now() - start;
  Event("setup").number("ns", setup.count()).number("held", held.bytes()).send();
  Replayer<Peer> replayer(peer, row.input.slots, row.streams);
  try {
    if (release) {
      measure_release(peer, replayer, row, held);
    } else {
      measure_speed(replayer, row, held);
    }
  } catch (const std::bad_alloc& error) {
    report_failure("out of memory", error.what());
  }
  Event("end").send();
  if (!replayer.free_leftovers(row.cap * 2)) leave(EXIT_SUCCESS);
}

}  // namespace bench

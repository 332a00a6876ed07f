// The modes with a limit. Their numbers are limits, in thousandths of peak live bytes.
//
// `ladder` finds the first under which one pass completes, and `limited` times passes under one.
// Both report the driver's peak, so that the caller can tell whether the limit held.
#pragma once

#include <cstddef>
#include <cstdint>
#include <new>

#include "peak.hpp"
#include "row.hpp"

namespace bench {

// Rounded up to a page, as `ebbpool replay --limit` does.
inline std::size_t limit_for(const Input& input, std::size_t thousandths) {
  constexpr std::size_t kPage = 2 * kMiB;
  const std::size_t bytes = (input.peak_live_bytes * thousandths + 999) / 1000;
  return (bytes + kPage - 1) / kPage * kPage;
}

// Calls `use(replayer, peak)` with a fresh peer. Returns false if that ran out of memory.
template <class Peer, class Use>
bool under_limit(const Row& row, std::size_t limit, Use use) {
  const PeakGauge peak;
  bool fitted = false;
  // Some peers allocate as they are made.
  try {
    Peer peer(limit);
    introduce(peer, row.own_streams());
    Replayer<Peer> replayer(peer, row.input.slots, row.streams);
    try {
      use(replayer, peak);
      fitted = true;
    } catch (const std::bad_alloc&) {
      // Its blocks are freed all the same, as PyTorch's allocator outlives the peer.
    }
    if (!replayer.free_leftovers(row.patience())) give_up_on_time();
  } catch (const std::bad_alloc&) {
  }
  synchronize();
  return fitted;
}

template <class Peer>
Pass whole_pass(Replayer<Peer>& replayer, const Row& row) {
  const Pass pass = replayer.run_within(row.input.ops, row.patience());
  if (pass.ops < row.input.ops.size()) give_up_on_time();
  return pass;
}

template <class Peer>
void run_ladder(const Row& row) {
  report_input(row.input.ops.size(), row.input.peak_live_bytes);
  std::size_t tried = kNoLimit;
  for (const std::size_t thousandths : row.numbers) {
    const std::size_t limit = limit_for(row.input, thousandths);
    if (limit == tried) continue;
    tried = limit;
    Event("figures").number("thousandths", thousandths).number("limit_bytes", limit).send();
    const auto once = [&](Replayer<Peer>& replayer, const PeakGauge& peak) {
      const Pass pass = whole_pass(replayer, row);
      report_pass(pass, peak.bytes());
    };
    if (under_limit<Peer>(row, limit, once)) return Event("end").send();
  }
  report_failure("out of memory", "under every limit of the ladder");
  Event("end").send();
}

template <class Peer>
void run_limited(const Row& row) {
  report_input(row.input.ops.size(), row.input.peak_live_bytes);
  const std::size_t limit = limit_for(row.input, row.numbers.at(0));
  Event("figures").number("limit_bytes", limit).send();
  const auto passes = [&](Replayer<Peer>& replayer, const PeakGauge& peak) {
    Nanos spent_warm{};
    for (int i = 0; i <= kWarmPasses && spent_warm < row.cap; ++i) {
      if (!replayer.free_leftovers(row.patience())) give_up_on_time();
      const Pass pass = whole_pass(replayer, row);
      report_pass(pass, peak.bytes());
      if (i > 0) spent_warm += pass.time;
    }
  };
  if (!under_limit<Peer>(row, limit, passes)) report_failure("out of memory", "under the limit");
  Event("end").send();
}

}  // namespace bench

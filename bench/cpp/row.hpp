// What the modes share.
//
// A peer is made from a limit in bytes, or from kNoLimit. It has `allocate(size, stream)`, which
// throws std::bad_alloc when out of memory, and `free(pointer, size, stream)`. It may also have
// `release()`, `attach(stream)`, and `free_unattached` for a stream that was not attached.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <span>
#include <string_view>
#include <vector>

#include "device.hpp"
#include "event.hpp"
#include "input.hpp"
#include "replayer.hpp"
#include "stopwatch.hpp"

namespace bench {

constexpr std::size_t kNoLimit = 0;
constexpr int kWarmPasses = 4;

struct Row {
  const std::vector<std::size_t>& numbers;
  const Input& input;
  // At least one for each of the input's.
  std::vector<cudaStream_t>& streams;
  Nanos cap;

  std::span<const cudaStream_t> own_streams() const { return {streams.data(), input.streams}; }

  // For a pass that says nothing unless it is whole.
  Nanos patience() const { return cap * kCeilingInCaps; }
};

// Skips every destructor: the driver takes back all that a process held.
[[noreturn]] inline void leave(int status) { std::_Exit(status); }

// Ends the row and the process, where the next row could not start clean and soon.
[[noreturn]] inline void end_and_leave() {
  Event("end").send();
  leave(EXIT_SUCCESS);
}

// Tells a peer of the streams that it will see, if it has a call for that.
template <class Peer>
void introduce(Peer& peer, std::span<const cudaStream_t> streams) {
  if constexpr (requires { peer.attach(streams.front()); }) {
    for (const cudaStream_t stream : streams) peer.attach(stream);
  }
}

inline void report_input(std::size_t ops, std::uint64_t peak_live_bytes) {
  Event("figures").number("ops", ops).number("peak_live_bytes", peak_live_bytes).send();
}

inline void report_pass(Pass pass, std::int64_t held_bytes) {
  Event("pass")
      .number("ops", pass.ops)
      .number("ns", pass.time.count())
      .number("held", held_bytes)
      .send();
}

inline void report_failure(std::string_view kind, std::string_view detail) {
  Event("failure").text("kind", kind).text("detail", detail).send();
}

[[noreturn]] inline void give_up_on_time() {
  report_failure("hit the time cap", "a pass took more than ten times the cap");
  end_and_leave();
}

}  // namespace bench

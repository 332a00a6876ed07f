// Runs rows on one peer, a fresh instance for each:  PROGRAM PEER speed|release CAP_SECONDS FILE...
//
// A row is reported in full before its peer is torn down. Whenever the next row could not start
// clean and soon, the process ends instead, and the caller starts another for the rows left.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "device.hpp"
#include "event.hpp"
#include "input.hpp"
#include "replayer.hpp"
#include "stopwatch.hpp"

namespace bench {

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr int kWarmPasses = 4;
// What the driver may keep for itself after a peer is destroyed.
constexpr std::int64_t kResidueBytes = 128 * kMiB;

struct Job {
  std::string peer;
  bool release;
  Nanos cap;
  std::vector<std::string> files;
};

inline Job parse_job(int argc, char** argv) {
  const std::vector<std::string> args(argv + 1, argv + argc);
  if (args.size() < 4 || (args[1] != "speed" && args[1] != "release")) {
    throw std::invalid_argument("expected PEER speed|release CAP_SECONDS FILE...");
  }
  const auto cap = std::chrono::duration<double>(std::stod(args[2]));
  return {args[0], args[1] == "release", std::chrono::duration_cast<Nanos>(cap),
          std::vector<std::string>(args.begin() + 3, args.end())};
}

// Skips every destructor: the driver takes back all that a process held.
[[noreturn]] inline void leave(int status) { std::_Exit(status); }

// Tells a peer of the streams that it will see, if it has a call for that.
template <class Peer>
void introduce(Peer& peer, std::span<const cudaStream_t> streams) {
  if constexpr (requires { peer.attach(streams.front()); }) {
    for (const cudaStream_t stream : streams) peer.attach(stream);
  }
}

// Pays for the library's one-time initialisation, on a small block and a large one.
template <class Peer>
void warm_up(cudaStream_t stream) {
  Peer peer;
  introduce(peer, {&stream, 1});
  for (const std::size_t size : {std::size_t{256}, 8 * kMiB}) {
    peer.free(peer.allocate(size, stream), size, stream);
  }
  synchronize();
}

// Returns the bytes held after the pass.
inline std::int64_t report_pass(Pass pass, const HeldGauge& held) {
  const std::int64_t bytes = held.bytes();
  Event("pass")
      .number("ops", pass.ops)
      .number("ns", pass.time.count())
      .number("held", bytes)
      .send();
  return bytes;
}

template <class Peer>
void measure_speed(Replayer<Peer>& replayer, const Input& input, Nanos cap, const HeldGauge& held) {
  const Pass first = replayer.run(input.ops, cap, held);
  std::int64_t most_held = report_pass(first, held);
  // Beyond the point where the first pass was cut, the peer is not warm.
  const auto warm_ops = std::span(input.ops).first(first.ops);
  Nanos spent{};
  for (int i = 0; i < kWarmPasses && spent < cap; ++i) {
    if (!replayer.free_leftovers(cap * kCeilingInCaps)) {
      Event("end").send();
      leave(EXIT_SUCCESS);
    }
    const Pass pass = replayer.run(warm_ops, cap, held);
    const std::int64_t now_held = report_pass(pass, held);
    // A peer that still grew may do better next time, so this pass is free.
    if (now_held <= most_held) spent += pass.time;
    most_held = std::max(most_held, now_held);
  }
}

template <class Peer>
void measure_release(Peer& peer, Replayer<Peer>& replayer, const Input& input, Nanos cap,
                     const HeldGauge& held) {
  // Part of a pass says nothing here, so the pass gets all the time there is.
  const Pass pass = replayer.run(input.ops, cap * kCeilingInCaps, held);
  report_pass(pass, held);
  if (pass.ops < input.ops.size()) return;
  synchronize();
  if constexpr (requires { peer.release(); }) peer.release();
  Event("released").number("held", held.bytes()).send();
}

template <class Peer>
void run_row(const Job& job, const Input& input, std::span<const cudaStream_t> streams,
             const HeldGauge& held) {
  const auto start = Clock::now();
  Peer peer;
  introduce(peer, streams.first(input.streams));
  const Nanos setup = Clock::now() - start;
  Event("setup")
      .number("ops", input.ops.size())
      .number("peak_live", input.peak_live_bytes)
      .number("ns", setup.count())
      .number("held", held.bytes())
      .send();
  Replayer<Peer> replayer(peer, input.slots, streams);
  try {
    if (job.release) {
      measure_release(peer, replayer, input, job.cap, held);
    } else {
      measure_speed(replayer, input, job.cap, held);
    }
  } catch (const std::bad_alloc& error) {
    Event("failure").text("kind", "out of memory").text("detail", error.what()).send();
  }
  Event("end").send();
  if (!replayer.free_leftovers(job.cap * 2)) leave(EXIT_SUCCESS);
}

template <class Peer>
void run_rows(const Job& job) {
  std::vector<cudaStream_t> streams;
  ensure_streams(streams, 1);
  warm_up<Peer>(streams.front());
  for (const std::string& file : job.files) {
    Event("begin").send();
    const Input input = read_input(file);
    ensure_streams(streams, input.streams);
    const HeldGauge held;
    run_row<Peer>(job, input, streams, held);
    synchronize();
    if (held.bytes() > kResidueBytes) return;
  }
}

// The body of every `main`. `choose` calls `run_rows` with the peer that the job names.
template <class Choose>
[[noreturn]] void run_program(int argc, char** argv, Choose choose) {
  try {
    const Job job = parse_job(argc, argv);
    check(cudaSetDevice(0), "cudaSetDevice");
    choose(job);
  } catch (const std::exception& error) {
    // Only the first line, as PyTorch appends a backtrace that would push the message out of view.
    const std::string message = error.what();
    std::fprintf(stderr, "%s\n", message.substr(0, message.find('\n')).c_str());
    leave(EXIT_FAILURE);
  }
  leave(EXIT_SUCCESS);
}

}  // namespace bench

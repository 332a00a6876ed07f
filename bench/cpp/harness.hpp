// Runs the tasks of job.hpp on one peer, a fresh instance for each.
//
// A row is reported in full before its peer is torn down. Whenever the next row could not start
// clean and soon, the process ends instead, and the caller starts another for the rows left.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <stdexcept>
#include <string>
#include <vector>

#include "busy.hpp"
#include "job.hpp"
#include "limits.hpp"
#include "row.hpp"
#include "speed.hpp"
#include "threads.hpp"

namespace bench {

// What the driver may keep for itself after a peer is destroyed.
constexpr std::int64_t kResidueBytes = 128 * kMiB;

// Pays for the library's one-time initialisation, on a small block and a large one.
template <class Peer>
void warm_up(cudaStream_t stream) {
  Peer peer(kNoLimit);
  introduce(peer, {&stream, 1});
  for (const std::size_t size : {std::size_t{256}, 8 * kMiB}) {
    peer.free(peer.allocate(size, stream), size, stream);
  }
  synchronize();
}

// Each mode sends the row's "end".
template <class Peer>
void run_row(const std::string& mode, const Row& row) {
  if (mode == "speed" || mode == "release") return run_unlimited<Peer>(row, mode == "release");
  if (mode == "ladder") return run_ladder<Peer>(row);
  if (mode == "limited") return run_limited<Peer>(row);
  if (mode == "busy") return run_busy<Peer>(row);
  if (mode == "attached") return run_threads<Peer>(row, Streams::kAttached);
  if (mode == "raw") return run_threads<Peer>(row, Streams::kRaw);
  if (mode == "shared") return run_threads<Peer>(row, Streams::kShared);
  throw std::invalid_argument(mode + " is not a mode");
}

template <class Peer>
void run_rows(const Job& job) {
  std::vector<cudaStream_t> streams;
  ensure_streams(streams, 1);
  warm_up<Peer>(streams.front());
  for (const Task& task : job.tasks) {
    Event("begin").send();
    const Input input = read_input(task.file);
    ensure_streams(streams, input.streams);
    const HeldGauge held;
    run_row<Peer>(task.mode, {task.numbers, input, streams, job.cap});
    synchronize();
    if (held.bytes() > kResidueBytes) return;
  }
}

// The body of every `main`. `choose` calls `run_rows` with the peer that the job names.
template <class Choose>
[[noreturn]] void run_program(int argc, char** argv, Choose choose) {
  try {
    const Job job = parse_job(argc, argv);
    use_device();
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

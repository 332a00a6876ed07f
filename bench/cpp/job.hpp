// The command line of every program here:  PROGRAM PEER CAP_SECONDS TASK...
//
// A task is one row, written MODE:NUMBERS:FILE. NUMBERS has commas between them, and may be empty.
#pragma once

#include <chrono>
#include <cstddef>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "stopwatch.hpp"

namespace bench {

struct Task {
  std::string mode;
  std::vector<std::size_t> numbers;
  std::string file;
};

struct Job {
  std::string peer;
  Nanos cap;
  std::vector<Task> tasks;
};

inline Task parse_task(const std::string& text) {
  Task task;
  std::string numbers;
  std::istringstream fields(text);
  std::getline(fields, task.mode, ':');
  std::getline(fields, numbers, ':');
  if (!std::getline(fields, task.file, '\0')) {
    throw std::invalid_argument(text + " is not MODE:NUMBERS:FILE");
  }
  std::istringstream list(numbers);
  for (std::string number; std::getline(list, number, ',');) {
    task.numbers.push_back(std::stoull(number));
  }
  return task;
}

inline Job parse_job(int argc, char** argv) {
  if (argc < 4) throw std::invalid_argument("expected PEER CAP_SECONDS MODE:NUMBERS:FILE...");
  const auto cap = std::chrono::duration<double>(std::stod(argv[2]));
  Job job{argv[1], std::chrono::duration_cast<Nanos>(cap), {}};
  for (int i = 3; i < argc; ++i) job.tasks.push_back(parse_task(argv[i]));
  return job;
}

}  // namespace bench

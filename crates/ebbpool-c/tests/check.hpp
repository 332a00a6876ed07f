// A small test runner. Each test has a process of its own, as the library keeps state for the whole process.
#pragma once

#include <ebbpool.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#if __has_include(<valgrind/valgrind.h>)
#include <valgrind/valgrind.h>
#endif

constexpr std::size_t MiB = std::size_t{1} << 20;

inline void require(bool holds, const char* what, const char* file, int line) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: %s\n  last error: %s\n", file, line, what, ebbpool_last_error());
  std::_Exit(EXIT_FAILURE);
}

inline bool error_says(const char* words) { return std::strstr(ebbpool_last_error(), words) != nullptr; }

#define CHECK(...) require((__VA_ARGS__), #__VA_ARGS__, __FILE__, __LINE__)
#define OK(call) CHECK((call) == EBBPOOL_OK)
#define FAILS(call, status, words) CHECK((call) == EBBPOOL_##status && error_says(words))
#define INVALID(call, words) FAILS(call, INVALID_ARGUMENT, words)
#define TEST(name)                                                          \
  static void name();                                                       \
  static const bool name##_is_listed = tests().emplace(#name, name).second; \
  static void name()

inline std::map<std::string, void (*)()>& tests() {
  static std::map<std::string, void (*)()> all;
  return all;
}

template <class Exception, class Work>
bool throws(Work work) {
  try {
    work();
  } catch (const Exception&) {
    return true;
  }
  return false;
}

// A test's own child abandons what it inherits of the library, on purpose. Valgrind would take that for leaks.
inline void note_fork() {
  static int depth = 0;
  if (++depth == 1) return;
#ifdef VALGRIND_CLO_CHANGE
  VALGRIND_CLO_CHANGE("--leak-check=no");
#endif
}

// Whether `work`, in a forked child that then exits normally, ends with status 0. The alarm ends a deadlock.
template <class Work>
bool succeeds_in_a_child(Work work) {
  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(200);
    note_fork();
    work();
    std::exit(EXIT_SUCCESS);
  }
  int status = 0;
  return waitpid(child, &status, 0) == child && status == 0;
}

// Runs the tests whose names contain the first argument, or all.
inline int run_tests(int argc, char** argv) {
  int ran = 0;
  int failed = 0;
  for (const auto& [name, test] : tests()) {
    if (argc > 1 && name.find(argv[1]) == std::string::npos) continue;
    const bool passed = succeeds_in_a_child(test);
    std::printf("%s %s\n", passed ? "ok    " : "FAILED", name.c_str());
    ++ran;
    failed += !passed;
  }
  std::printf("%d of %d passed\n", ran - failed, ran);
  return ran == 0 || failed > 0;
}

// Whether `pool` is on a GPU, which EBBPOOL_TEST_GPU=required insists on.
inline bool on_gpu(const ebbpool_pool* pool) {
  ebbpool_pool_info info;
  OK(ebbpool_pool_describe(pool, &info, sizeof info));
  const char* wish = std::getenv("EBBPOOL_TEST_GPU");
  CHECK(info.on_gpu || wish == nullptr || std::strcmp(wish, "required") != 0);
  return info.on_gpu;
}

// The log setting.
#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <set>
#include <sstream>

#include "rig.hpp"

struct LogFolder {
  const std::filesystem::path path = std::filesystem::temp_directory_path() / ("ebbpool-" + std::to_string(getpid()));

  LogFolder() { std::filesystem::create_directory(path); }
  ~LogFolder() { std::filesystem::remove_all(path); }

  std::string setting(const char* name) const { return "log=" + (path / name).string(); }

  bool ends_in_nul(const std::string& name) const { return std::ifstream(path / name).seekg(-1, std::ios::end).get() == 0; }

  // The action, size and stream of each row. Each free must follow its allocation, and come before the next.
  std::vector<std::string> rows(const std::string& name) const {
    std::ifstream file(path / name);
    std::string line;
    CHECK(std::getline(file, line) && line == "Thread,Time,Action,Pointer,Size,Stream");
    std::vector<std::string> all;
    std::set<std::string> live;
    while (std::getline(file, line) && line[0] != 0) {
      std::istringstream row(line);
      std::string fields[6];
      for (std::string& field : fields) std::getline(row, field, ',');
      if (fields[2] == "allocate") CHECK(live.insert(fields[3]).second);
      if (fields[2] == "free") CHECK(live.erase(fields[3]) == 1);
      all.push_back(fields[2] + " " + fields[4] + " " + fields[5]);
    }
    return all;
  }
};

TEST(the_log_has_pointers_buffers_failures_and_every_way_of_freeing) {
  const LogFolder folder;
  const Rig rig({"limit=8MiB", folder.setting("{pid}-{device}.csv").c_str()});
  const ebbpool_stream both[] = {nullptr, rig.stream};
  std::ostringstream stream;
  stream << " " << rig.stream;
  std::vector<std::string> expected;
  const auto expect = [&](const std::string& size, const std::string& freed_on) {
    expected.insert(expected.end(), {"allocate " + size + stream.str(), "free " + size + freed_on});
  };
  OK(ebbpool_free(rig.pool, rig.allocate(1)));
  OK(ebbpool_free_after(rig.pool, rig.allocate(2), both, 2));
  OK(ebbpool_free_after_device(rig.pool, rig.allocate(3)));
  CHECK(returns(rig.filled(4, 0)));
  const ebbpool_buffer shared = rig.filled(5, 0);
  OK(ebbpool_buffer_use(shared, nullptr, false, nullptr));
  CHECK(returns(shared));
  for (const char* size : {"1", "2", "3", "4", "5"}) expect(size, stream.str());
  void* pointer = rig.allocate(6);
  OK(ebbpool_free_on(rig.pool, pointer, nullptr));
  expect("6", " 0");
  INVALID(ebbpool_free(rig.pool, pointer), "not a live pointer");
  OK(ebbpool_free(rig.pool, rig.allocate(0)));
  FAILS(ebbpool_allocate(rig.pool, 9'000'000, nullptr, &pointer), OUT_OF_MEMORY, "limit");
  expected.push_back("allocate failure 9000000 0");
  OK(ebbpool_flush_log(rig.pool));
  CHECK(folder.rows(std::to_string(getpid()) + "-0.csv") == expected);
}

TEST(the_log_is_in_an_order_that_replays_under_threads) {
  const LogFolder folder;
  {
    const Rig rig({folder.setting("run.csv").c_str()});
    std::atomic<void*> passed{nullptr};
    on_threads(4, [&](int) {
      for (int i = 0; i < 5000; ++i) {
        OK(ebbpool_free(rig.pool, passed.exchange(rig.allocate(256))));
        CHECK(returns(rig.filled(256, 0)));
      }
    });
  }
  CHECK(folder.rows("run.csv").size() == 4 * 5000 * 4 - 1);
}

TEST(a_forked_child_leaves_the_log_alone_and_its_own_is_flushed_at_exit) {
  const LogFolder folder;
  const Rig rig({folder.setting("run.csv").c_str()});
  void* pointer = rig.allocate(1);
  CHECK(succeeds_in_a_child([&] {
    OK(ebbpool_free(rig.pool, pointer));
    FAILS(ebbpool_flush_log(rig.pool), UNAVAILABLE, "fork");
    static const Rig* own = new Rig({"backend=host", folder.setting("run.csv").c_str()});
    OK(ebbpool_free(own->pool, own->allocate(2)));
  }));
  OK(ebbpool_flush_log(rig.pool));
  CHECK(folder.rows("run.csv").size() == 1 && folder.rows("run.2.csv").size() == 2);
}

TEST(a_log_that_cannot_be_written_says_so_and_stops_no_allocation) {
  const LogFolder folder;
  ebbpool_pool* pool;
  INVALID(create({folder.setting("missing/run.csv").c_str()}, &pool), "log: cannot write");
  const Rig rig({"log=/dev/full"});
  FAILS(ebbpool_flush_log(rig.pool), DRIVER_ERROR, "space");
  OK(ebbpool_free(rig.pool, rig.allocate(1)));
  OK(ebbpool_flush_log(Rig().pool));
}

TEST(the_log_of_an_unused_pool_has_its_header_before_any_flush) {
  const LogFolder folder;
  const Rig rig({folder.setting("run.csv").c_str()});
  CHECK(folder.rows("run.csv").empty());
}

TEST(every_threads_rows_and_the_failure_outlive_a_kill) {
  const LogFolder folder;
  CHECK(!succeeds_in_a_child([&] {
    const Rig rig({"backend=host", "limit=8MiB", folder.setting("run.csv").c_str()});
    on_threads(4, [&](int) {
      for (int i = 0; i < 10000; ++i) OK(ebbpool_free(rig.pool, rig.allocate(256)));
    });
    void* pointer;
    CHECK(ebbpool_allocate(rig.pool, 9'000'000, nullptr, &pointer) == EBBPOOL_OUT_OF_MEMORY);
    raise(SIGKILL);
  }));
  const std::vector<std::string> rows = folder.rows("run.csv");
  CHECK(rows.size() == 80001 && rows.back() == "allocate failure 9000000 0" && folder.ends_in_nul("run.csv"));
}

TEST(a_flush_and_an_exit_leave_plain_csv_even_if_a_destructor_frees_later) {
  const LogFolder folder;
  CHECK(succeeds_in_a_child([&] {
    static const Rig* rig;
    static void* pointer;
    // Before the library's own, so that it runs after.
    std::atexit([] { OK(ebbpool_free(rig->pool, pointer)); });
    rig = new Rig({"backend=host", folder.setting("run.csv").c_str()});
    OK(ebbpool_flush_log(rig->pool));
    CHECK(!folder.ends_in_nul("run.csv"));
    pointer = rig->allocate(1);
    CHECK(folder.ends_in_nul("run.csv"));
  }));
  CHECK(folder.rows("run.csv").size() == 2 && !folder.ends_in_nul("run.csv"));
}

TEST(a_log_that_runs_out_of_room_stops_there_and_shows_that) {
  const LogFolder folder;
  const Rig rig({"backend=host", folder.setting("run.csv").c_str()});
  // The host backend's memory is a file too.
  rig.allocate(256);
  const rlimit small{100'000, 100'000};
  CHECK(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &small) == 0);
  for (int i = 0; i < 5000; ++i) OK(ebbpool_free(rig.pool, rig.allocate(256)));
  FAILS(ebbpool_flush_log(rig.pool), DRIVER_ERROR, "stops short");
  CHECK(folder.rows("run.csv").size() > 500 && folder.ends_in_nul("run.csv"));
}

TEST(an_error_other_than_out_of_memory_is_not_logged_as_a_failure) {
  const LogFolder folder;
  const Rig rig({"backend=host", folder.setting("run.csv").c_str()});
  const rlimit small{100'000, 100'000};
  CHECK(signal(SIGXFSZ, SIG_IGN) != SIG_ERR && setrlimit(RLIMIT_FSIZE, &small) == 0);
  void* pointer;
  CHECK(ebbpool_allocate(rig.pool, 256, nullptr, &pointer) == EBBPOOL_DRIVER_ERROR);
  CHECK(ebbpool_allocate_aligned(rig.pool, 256, 3, nullptr, &pointer) == EBBPOOL_INVALID_ARGUMENT);
  CHECK(folder.rows("run.csv").empty());
}

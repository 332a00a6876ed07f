// Fork, exit, and several copies of the library.
#include <pthread.h>

#include <filesystem>

#include "rig.hpp"

TEST(a_forked_child_ignores_frees_refuses_the_rest_and_harms_nobody) {
  const Rig rig;
  void* pointer = rig.allocate(MiB);
  const ebbpool_buffer buffer = rig.filled(MiB, 'p');
  std::atomic<bool> started{false}, stop{false};
  std::thread busy([&] {
    for (; !stop; started = true) {
      OK(ebbpool_free(rig.pool, rig.allocate(256)));
      CHECK(returns(rig.filled(256, 0)));
      std::this_thread::yield();
    }
  });
  while (!started) std::this_thread::yield();
  for (int i = 0; i < 10; ++i) {
    CHECK(succeeds_in_a_child([&] {
      void* more;
      FAILS(ebbpool_allocate(rig.pool, 1, rig.stream, &more), UNAVAILABLE, "fork");
      FAILS(ebbpool_trim(rig.pool, 0, true, nullptr, 0), UNAVAILABLE, "fork");
      FAILS(ebbpool_buffer_fill(buffer, 0, 1, "c", 1, rig.stream), UNAVAILABLE, "fork");
      OK(ebbpool_free(rig.pool, pointer));
      OK(ebbpool_stream_release(rig.pool, rig.stream));
      OK(ebbpool_pool_release(rig.pool));
      const Rig own({"backend=host"});
      const ebbpool_buffer mine = own.filled(MiB, 'c');
      CHECK(!returns(buffer) && own.read(mine, 0, 1) == "c" && returns(mine));
    }));
  }
  stop = true;
  busy.join();
  CHECK(rig.read(buffer, 0, MiB) == std::string(MiB, 'p') && returns(buffer));
  OK(ebbpool_free(rig.pool, pointer));
}

// A fork keeps others from adding fork handlers, as the first call does. So it may well catch that call half-way.
TEST(a_fork_during_the_first_call_of_another_thread_leaves_the_child_able_to_start) {
  static std::atomic<bool> ready{false}, forking{false};
  ebbpool_version();
  for (int i = 0; i < 10; ++i) {
    CHECK(succeeds_in_a_child([] {
      pthread_atfork([] { forking = true; }, nullptr, nullptr);
      std::thread first([] {
        for (ready = true; !forking;) std::this_thread::yield();
        ebbpool_buffer_describe(1, nullptr, 0);
      });
      while (!ready) std::this_thread::yield();
      CHECK(succeeds_in_a_child([] {
        alarm(20);
        const Rig own({"backend=host"});
        OK(ebbpool_free(own.pool, own.allocate(1)));
      }));
      first.join();
    }));
  }
}

TEST(exit_with_live_buffers_and_busy_threads_is_silent) {
  std::FILE* output = std::tmpfile();
  CHECK(succeeds_in_a_child([&] {
    dup2(fileno(output), STDOUT_FILENO);
    dup2(fileno(output), STDERR_FILENO);
    static const ebbpool_buffer late = Rig().filled(MiB, 0);
    std::atexit([] { ebbpool_buffer_free(late, nullptr); });
    static const Rig* rig = new Rig;
    static std::atomic<int> turns{0};
    rig->filled(MiB, 0);
    for (int i = 0; i < 3; ++i) {
      std::thread([] {
        for (;; ++turns, std::this_thread::yield()) {
          void* pointer = nullptr;
          ebbpool_allocate(rig->pool, 4 * MiB, rig->stream, &pointer);
          ebbpool_free(rig->pool, pointer);
          ebbpool_trim(rig->pool, 0, false, nullptr, 0);
        }
      }).detach();
    }
    while (turns < 30) std::this_thread::yield();
  }));
  CHECK(lseek(fileno(output), 0, SEEK_END) == 0);
}

TEST(a_second_copy_of_the_library_shares_pools_buffers_and_errors) {
  Dl_info ours;
  CHECK(dladdr(ebbpool_version(), &ours) != 0);
  const auto path = std::filesystem::temp_directory_path() / ("libebbpool-copy-" + std::to_string(getpid()) + ".so");
  std::filesystem::copy_file(ours.dli_fname, path);
  void* copy = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  std::filesystem::remove(path);
#define THEIR(function) reinterpret_cast<decltype(&function)>(dlsym(copy, #function))
  CHECK(copy != nullptr && THEIR(ebbpool_default_pool) != &ebbpool_default_pool);
  ebbpool_pool *theirs, *mine;
  OK(THEIR(ebbpool_default_pool)(0, &theirs));
  OK(ebbpool_default_pool(0, &mine));
  ebbpool_buffer buffer;
  OK(THEIR(ebbpool_buffer_create)(mine, 8, nullptr, &buffer));
  CHECK(theirs == mine && returns(buffer));
  FAILS(THEIR(ebbpool_buffer_describe)(buffer, nullptr, 0), USE_AFTER_FREE, "freed");
}

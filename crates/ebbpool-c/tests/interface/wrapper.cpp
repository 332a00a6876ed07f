// The C++ wrapper.
#include <ebbpool.hpp>
#include <memory>

#include "rig.hpp"

TEST(the_wrapper_frees_each_thing_once_however_it_is_moved) {
  const auto pool = ebbpool::pool::create();
  ebbpool_stream handle;
  {
    ebbpool::stream first(pool), stream(pool);
    handle = first;
    stream = std::move(first);
    ebbpool::buffer buffer(pool, 8, stream), other(pool, 100, stream);
    buffer.fill(std::uint16_t{0x6261}, stream);
    buffer.write(7, "z", 1, stream);
    other = ebbpool::buffer(pool, 4, stream);
    other.copy_from(buffer.view(4, 4), stream);
    char seen[5] = {};
    other.read(0, seen, 4, stream);
    stream.synchronize();
    CHECK(std::string(seen) == "abaz" && pool.stats().live_bytes == 12);
    CHECK(buffer.view(2, 1).use<const char>(stream) == buffer.use<char>(stream) + 2);
    CHECK(buffer.free() && !buffer.free() && throws<ebbpool::error>([&] { buffer.size(); }));
    pool.free(pool.allocate(1, stream));
    pool.free(pool.allocate_aligned(1, 4096, stream), stream);
  }
  INVALID(ebbpool_stream_release(pool.get(), handle), "not attached");
  CHECK(pool.trim().held_bytes == 0 && pool.compact().held_bytes == 0);
  CHECK(pool.suspend().copied_bytes == 0 && pool.resume().restored_bytes == 0);
  CHECK(pool != ebbpool::pool::get_default());
  pool.set_default();
  CHECK(pool == ebbpool::pool::get_default() && pool.describe().limit_bytes == EBBPOOL_NONE);
}

TEST(the_wrapper_says_when_a_stream_cannot_be_detached) {
  const auto pool = ebbpool::pool::create();
  auto stream = ebbpool::stream::attach(pool, Rig().foreign_stream());
  ebbpool::buffer buffer(pool, 1, stream);
  CHECK(throws<ebbpool::error>([&] { stream.release(); }));
  buffer.free();
  stream.release();
}

TEST(the_wrapper_throws_bad_alloc_and_lets_nothing_out_of_a_hook) {
  const auto pool = ebbpool::pool::create({"limit=8MiB"});
  const auto runs = std::make_shared<int>(0);
  const ebbpool_hook collector = pool.on_collect([runs](ebbpool_collection) { throw ++*runs; });
  const ebbpool_hook callback = pool.on_out_of_memory([runs](const ebbpool_out_of_memory&) { throw ++*runs; });
  const ebbpool::buffer most(pool, 4 * MiB, nullptr);
  std::uint64_t requested = 0;
  try {
    pool.free(pool.allocate(6 * MiB, nullptr));
  } catch (const std::bad_alloc& lack) {
    requested = dynamic_cast<const ebbpool::out_of_memory&>(lack).figures().requested_bytes;
  }
  pool.remove_hook(collector);
  pool.remove_hook(callback);
  CHECK(requested == 6 * MiB && *runs >= 3 && runs.use_count() == 1);
  CHECK(throws<ebbpool::error>([] { ebbpool::pool::create({"limit=some"}); }));
}

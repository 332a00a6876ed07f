// A view that outlives its buffer, a cache that is emptied when memory runs out, and a compaction.
#include <ebbpool.hpp>
#include <iostream>
#include <vector>

int main() {
  const auto pool = ebbpool::pool::create({"limit=64MiB"});
  const ebbpool::stream stream(pool);

  ebbpool::buffer all(pool, 1000 * sizeof(float), stream);
  all.fill(2.5F, stream);
  const ebbpool::buffer last = all.view(999 * sizeof(float), sizeof(float));
  all.free();  // The view keeps the memory.

  std::vector<ebbpool::buffer> cache;
  cache.emplace_back(pool, 40 << 20, stream);
  pool.on_out_of_memory([&cache](const ebbpool_out_of_memory&) { cache.clear(); });
  ebbpool::buffer large(pool, 40 << 20, stream);

  large.free();
  pool.compact();  // Only the page under the view stays held.

  float value = 0;
  last.read(0, &value, sizeof value, stream);
  std::cout << "the view has " << value << ", and the cache " << cache.size() << " buffers, in "
            << (pool.stats().held_bytes >> 20) << " MiB\n";
}

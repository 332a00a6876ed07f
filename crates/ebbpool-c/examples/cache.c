// A cached buffer that a hook frees when memory runs out, and a compaction.
#include <ebbpool.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ebbpool_status status) {
  if (status != EBBPOOL_OK) {
    fprintf(stderr, "%s\n", ebbpool_last_error());
    exit(EXIT_FAILURE);
  }
}

static void drop_cache(const ebbpool_out_of_memory *lack, void *cache) {
  (void)lack;
  ebbpool_buffer_free(*(ebbpool_buffer *)cache, NULL);  // A second free would do nothing.
}

int main(void) {
  const char *settings[] = {"limit=64MiB", NULL};
  ebbpool_pool *pool;
  ebbpool_buffer cache, large, small;
  ebbpool_compacted compacted;

  check(ebbpool_pool_create(settings, &pool));
  check(ebbpool_buffer_create(pool, 1000, NULL, &small));
  check(ebbpool_buffer_create(pool, 40 << 20, NULL, &cache));
  check(ebbpool_on_out_of_memory(pool, drop_cache, NULL, &cache, NULL));
  check(ebbpool_buffer_create(pool, 40 << 20, NULL, &large));  // It fits once the cache has gone.

  check(ebbpool_buffer_free(large, NULL));
  check(ebbpool_compact(pool, false, &compacted, sizeof compacted));
  printf("the small buffer holds %" PRIu64 " MiB\n", compacted.held_bytes >> 20);

  check(ebbpool_buffer_free(small, NULL));
  check(ebbpool_pool_release(pool));
  return EXIT_SUCCESS;
}

// Allocates and frees a pointer on a stream, and gives the memory back.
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

int main(void) {
  const char *settings[] = {"limit=1GiB", NULL};
  ebbpool_pool *pool;
  ebbpool_stream stream;
  void *workspace;
  ebbpool_trimmed trimmed;

  check(ebbpool_pool_create(settings, &pool));
  check(ebbpool_stream_create(pool, 0, &stream));

  check(ebbpool_allocate(pool, 64 << 20, stream, &workspace));
  // Launch kernels on `stream` that use `workspace`.
  check(ebbpool_free(pool, workspace));  // At once: there is no need to wait for them.

  check(ebbpool_trim(pool, 0, true, &trimmed, sizeof trimmed));
  printf("ebbpool %s holds %" PRIu64 " bytes\n", ebbpool_version(), trimmed.held_bytes);

  check(ebbpool_stream_release(pool, stream));
  check(ebbpool_pool_release(pool));
  return EXIT_SUCCESS;
}

// Two graphs that share their scratch memory. The calls to CUDA are comments, so that it builds with no toolkit.
#include <ebbpool.h>
#include <stdio.h>
#include <stdlib.h>

static void check(ebbpool_status status) {
  if (status != EBBPOOL_OK) {
    fprintf(stderr, "%s\n", ebbpool_last_error());
    exit(EXIT_FAILURE);
  }
}

int main(void) {
  ebbpool_pool *pool;
  ebbpool_stream stream;
  ebbpool_graph_pool shared;
  void *scratch[2];

  check(ebbpool_pool_create(NULL, &pool));
  check(ebbpool_stream_create(pool, 0, &stream));
  check(ebbpool_graph_pool_create(pool, &shared));

  for (int i = 0; i < 2; ++i) {
    check(ebbpool_announce_capture(pool));
    // cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
    check(ebbpool_graph_allocate(pool, shared, 1 << 20, stream, &scratch[i]));
    // Launch kernels on `stream` that use it.
    check(ebbpool_free_on(pool, scratch[i], stream));  // The graph keeps it.
    // cudaStreamEndCapture(stream, &graphs[i]);
    check(ebbpool_end_announcement(pool));
  }
  puts(scratch[0] == scratch[1] ? "the graphs share their memory" : "each graph has its own memory");

  check(ebbpool_graph_pool_release(pool, shared));
  check(ebbpool_stream_release(pool, stream));
  check(ebbpool_pool_release(pool));
  return EXIT_SUCCESS;
}

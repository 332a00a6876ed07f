// Allocates through a real CUDA runtime, and prints how many bytes the pool then has live.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <ebbpool.h>
#include <stdio.h>

int cudaMallocAsync(void** block, size_t size, void* stream);
int cudaDeviceReset(void);

#define FOUND(name) ((__typeof__(&name))dlsym(RTLD_DEFAULT, #name))

int main(void) {
  void *block, *context;
  void*** const looked_up = dlsym(RTLD_DEFAULT, "standin_looked_up");
  if (looked_up) {
    // A runtime does not start on the stand-in, which lacks the driver's private tables. It has got its functions by then.
    cudaMallocAsync(&block, 4096, NULL);
    ((int (*)(void**, int))dlsym(RTLD_DEFAULT, "cuDevicePrimaryCtxRetain"))(&context, 0);
    ((int (*)(void*))dlsym(RTLD_DEFAULT, "cuCtxPushCurrent_v2"))(context);
    if (((__typeof__(&cudaMallocAsync))**looked_up)(&block, 4096, NULL)) return 1;
  } else if (cudaMallocAsync(&block, 512, NULL) || cudaDeviceReset() || cudaMallocAsync(&block, 4096, NULL)) {
    return 1;
  }
  ebbpool_pool* pool;
  ebbpool_stats stats;
  if (FOUND(ebbpool_find_default_pool)(0, &pool) || FOUND(ebbpool_get_stats)(pool, &stats, sizeof stats)) return 2;
  printf("%lu\n", stats.live_bytes);
}

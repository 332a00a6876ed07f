// A program that knows nothing of Python, and is linked to no copy of ebbpool. Each argument is a step.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <ebbpool.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define CALL(function, ...) ((__typeof__(&function))dlsym(RTLD_DEFAULT, #function))(__VA_ARGS__)

static void allocate(size_t size) {
  ebbpool_pool *pool;
  void *memory;
  if (CALL(ebbpool_default_pool, 0, &pool) || CALL(ebbpool_allocate, pool, size, NULL, &memory)) puts("refused");
}

// Prints the file that has the driver's `function`, for a program that opens the driver as `name`.
static void locate(const char *name, const char *function) {
  Dl_info info;
  puts(dladdr(dlsym(dlopen(name, RTLD_LAZY), function), &info) ? info.dli_fname : "nowhere");
}

// Calls the driver, as a runtime would, with at most two arguments.
static void call(const char *function, size_t first, size_t second) {
  int (*found)(size_t, size_t) = dlsym(dlopen("libcuda.so.1", RTLD_LAZY), function);
  if (found(first, second)) printf("%s failed\n", function);
}

static void allocate_and_free(void) {
  size_t context, memory;
  call("cuInit", 0, 0);
  call("cuDevicePrimaryCtxRetain", (size_t)&context, 0);
  call("cuCtxPushCurrent_v2", context, 0);
  call("cuMemAlloc_v2", (size_t)&memory, 5 << 20);
  call("cuMemFree_v2", memory, 0);
}

static void count_threads(void) {
  DIR *threads = opendir("/proc/self/task");
  int count = -2;
  while (readdir(threads)) count++;
  closedir(threads);
  printf("%d\n", count);
}

static void (*replaced)(int);

static void chain(int number) {
  if (replaced != SIG_DFL) replaced(number);
}

int main(int count, char **steps) {
  setbuf(stdout, NULL);
  for (char **step = steps + 1; step < steps + count; step++) {
    if (atoi(*step)) allocate((size_t)atoi(*step) << 20);
    if (!strncmp(*step, "libcuda", 7)) locate(*step, "cuStreamEndCapture"), locate(*step, "cuInit");
    if (!strcmp(*step, "malloc")) allocate_and_free();
    if (!strcmp(*step, "reset")) call("cuDevicePrimaryCtxReset_v2", 0, 0);
    if (!strcmp(*step, "threads")) count_threads();
    if (!strcmp(*step, "handle")) replaced = signal(SIGTERM, chain);
    if (!strcmp(*step, "terminate")) raise(SIGTERM);
    if (!strcmp(*step, "kill")) raise(SIGKILL);
    // The child takes the remaining steps.
    if (!strcmp(*step, "fork") && fork()) return wait(NULL) < 0;
  }
  return 0;
}

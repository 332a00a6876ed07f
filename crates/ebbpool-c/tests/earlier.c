// With EARLIER defined, an earlier release of the library that has few functions. Without, a program that loads that
// and then this release: earlier FIRST SECOND
#include <dlfcn.h>
#include <ebbpool.h>
#include <stdio.h>
#include <string.h>

#ifdef EARLIER

const char *ebbpool_version(void) { return "0.0.1"; }
const char *ebbpool_last_error(void) { return "the earlier release's error"; }

// Its pool has a layout that this release does not know.
ebbpool_status ebbpool_default_pool(int32_t device, ebbpool_pool **out) {
  *out = (ebbpool_pool *)8;
  return device == 0 ? EBBPOOL_OK : EBBPOOL_INVALID_ARGUMENT;
}

#else

int main(int argc, char **argv) {
  void *later = argc == 3 && dlopen(argv[1], RTLD_NOW) ? dlopen(argv[2], RTLD_NOW) : NULL;
  if (later == NULL) return 1;
  ebbpool_status (*default_pool)(int32_t, ebbpool_pool **), (*reset_peaks)(const ebbpool_pool *);
  const char *(*last_error)(void);
  *(void **)&default_pool = dlsym(later, "ebbpool_default_pool");
  *(void **)&reset_peaks = dlsym(later, "ebbpool_reset_peaks");
  *(void **)&last_error = dlsym(later, "ebbpool_last_error");
  ebbpool_pool *pool = NULL;
  const bool refuses = default_pool(0, &pool) == EBBPOOL_OK && reset_peaks(pool) == EBBPOOL_UNAVAILABLE &&
                       strstr(last_error(), "lacks ebbpool_reset_peaks") != NULL;
  if (refuses && default_pool(1, &pool) != EBBPOOL_OK && strstr(last_error(), "release's error") != NULL) return 0;
  fprintf(stderr, "the last error is: %s\n", last_error());
  return 1;
}

#endif

// copies LIBRARY...: loads each, the first privately and the rest globally, and checks that they have one default pool.
// With LINKED defined, so has the copy in this program.
#include <dlfcn.h>
#include <ebbpool.h>
#include <stdio.h>

int main(int argc, char **argv) {
  ebbpool_pool *first = NULL;
#ifdef LINKED
  if (ebbpool_default_pool(0, &first) != EBBPOOL_OK) return 1;
#endif
  for (int i = 1; i < argc; ++i) {
    ebbpool_status (*default_pool)(int32_t, ebbpool_pool **) = NULL;
    ebbpool_pool *pool = NULL;
    void *copy = dlopen(argv[i], RTLD_NOW | (i == 1 ? RTLD_LOCAL : RTLD_GLOBAL));
    if (copy != NULL) *(void **)&default_pool = dlsym(copy, "ebbpool_default_pool");
    if (default_pool == NULL || default_pool(0, &pool) != EBBPOOL_OK || (first != NULL && pool != first)) {
      fprintf(stderr, "%s does not share the default pool\n", argv[i]);
      return 1;
    }
    first = pool;
  }
  return argc < 2;
}

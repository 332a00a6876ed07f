// A library that opens the driver by itself, and keeps its functions in variables of the same names. With USER, a library
// that only uses those variables. With PROGRAM, a program that opens its arguments and calls each one's `check`, and with
// LINKED too, uses one of the variables itself.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

// We wrap the second and not the first.
extern int (*cuInit)(unsigned);
extern void *cuMemAlloc_v2;

#if defined PROGRAM

int main(int count, char **libraries) {
#ifdef LINKED
  if (!cuMemAlloc_v2) return 1;
#endif
  for (int i = 1; i < count; i++) puts(((const char *(*)(void))dlsym(dlopen(libraries[i], RTLD_LAZY), "check"))());
}

#elif defined USER

const char *check(void) { return cuInit(0) ? "cuInit failed" : "used"; }

#else

int (*cuInit)(unsigned);
void *cuMemAlloc_v2;
void **const variables[] = {&cuMemAlloc_v2};

__attribute__((constructor)) static void load(void) {
  if (cuInit || cuMemAlloc_v2) return;
  void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  cuInit = dlsym(driver, "cuInit");
  **(void **const volatile *)variables = dlsym(driver, "cuMemAlloc_v2");
}

const char *check(void) {
  Dl_info info;
  return cuInit(0) == 0 && dladdr(cuMemAlloc_v2, &info) ? info.dli_fname : "not loaded";
}

#endif

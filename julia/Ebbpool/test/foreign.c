/* C code that shares a pool with Julia. It is handed the library's functions, so it needs no header and no linking. */

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    int (*allocate)(void *pool, size_t size, void *stream, void **out);
    void *pool;
    size_t size;
    int status;
} request;

static void *serve(void *argument) {
    request *r = argument;
    void *out;
    r->status = r->allocate(r->pool, r->size, NULL, &out);
    return NULL;
}

/* Allocates on a thread that Julia has never seen, and returns the status. */
int allocate_on_new_thread(void *allocate, void *pool, size_t size) {
    request r = {allocate, pool, size, -1};
    pthread_t thread;
    if (pthread_create(&thread, NULL, serve, &r) == 0) pthread_join(thread, NULL);
    return r.status;
}

static request last;

static void serve_last(void) {
    const int out_of_memory = 1;
    if (allocate_on_new_thread(last.allocate, last.pool, last.size) != out_of_memory) _exit(9);
}

/* Makes a request that must run out of memory, once Julia has shut down. */
void fail_after_exit(void *allocate, void *pool, size_t size) {
    last = (request){allocate, pool, size, -1};
    atexit(serve_last);
}

/* 0 at first, 1 while `stall` waits, 2 to let it go, and 3 if it gave up. */
static atomic_int gate;

/* An out-of-memory callback that keeps its thread inside the library. It gives up so that a deadlock is reported. */
void stall(const void *lack, void *user) {
    gate = 1;
    for (int turn = 0; gate == 1; turn++) {
        if (turn == 120000) gate = 3;
        usleep(1000);
    }
}

int read_gate(void) { return gate; }
int open_gate(void) { return atomic_exchange(&gate, 2); }

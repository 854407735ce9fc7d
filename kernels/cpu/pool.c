// The CPU target's thread pool. One call runs a whole launch sequence.
//
// A kernel's tasks are cut into chunks, and each thread is dealt an equal run of them, so that it
// meets the same rows in layer after layer. A thread that runs out steals from the others. The
// caller only ever waits for chunks that have been claimed: a worker that is asleep, or that has
// lost its core to another process, delays nobody.
//
// Saved programs carry this file's machine code, so `farm_run` keeps its meaning in every release.

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

enum {
  MAX_THREADS = 256,
  CHUNKS_PER_THREAD = 16,
  // How long a waiting thread spins before it starts to offer its core to others.
  WORKER_SPIN_NS = 20 * 1000,
  CALLER_SPIN_NS = 200 * 1000,
  // Long enough to bridge the host's work between two launch sequences.
  WORKER_AWAKE_NS = 1000 * 1000,
};

typedef void Kernel(const int64_t* arguments, int64_t first, int64_t end, void* workspace);

typedef struct {
  Kernel* kernel;
  int64_t at; // Where its number of tasks stands among the words. Its arguments follow.
} Launch;

// Unclaimed chunks. With `threads` in the same word, a claim cannot succeed for a thread that the
// current job leaves out, however stale that thread's view is.
typedef union {
  struct {
    uint16_t first, end, threads;
  };
  uint64_t word;
} Share;

typedef struct {
  _Alignas(128) _Atomic uint64_t share;
  atomic_bool asleep;
  pthread_mutex_t lock;
  pthread_cond_t wake;
} Thread;

// Written before the shares are dealt, and read only by a thread that holds a claim.
static struct {
  _Alignas(128) Kernel* kernel;
  const int64_t* arguments;
  int64_t tasks, chunks;
  char* workspace;
  int64_t workspace_bytes;
  _Alignas(128) _Atomic int64_t unfinished;
} job;

static Thread pool[MAX_THREADS]; // The caller is thread 0.
static int started = 1;
static pthread_mutex_t in_use = PTHREAD_MUTEX_INITIALIZER;

static int64_t now_ns(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * (int64_t)1000000000 + time.tv_nsec;
}

static void relax(void) {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// Does half of what `owner` has left: the front half of one's own, the back half of another's.
// Returns the job's number of threads, or 0 if there was nothing for `self`.
static int claim_and_run(int self, int owner) {
  Share seen = {.word = atomic_load(&pool[owner].share)}, left;
  int first, count;
  do {
    if (seen.first == seen.end || self >= seen.threads) return 0;
    count = (seen.end - seen.first + 1) / 2;
    left = seen;
    if (self == owner) {
      first = seen.first;
      left.first += count;
    } else {
      first = left.end -= count;
    }
  } while (!atomic_compare_exchange_weak(&pool[owner].share, &seen.word, left.word));
  job.kernel(job.arguments, job.tasks * first / job.chunks,
             job.tasks * (first + count) / job.chunks, job.workspace + self * job.workspace_bytes);
  atomic_fetch_sub(&job.unfinished, count);
  return seen.threads;
}

static void work(int self, int threads) {
  for (int step = 0; step < threads; step++)
    while (claim_and_run(self, (self + step) % threads))
      continue;
}

static bool has_share(int self) {
  Share share = {.word = atomic_load(&pool[self].share)};
  return share.first != share.end;
}

static bool is_finished(int self) {
  (void)self;
  return atomic_load(&job.unfinished) == 0;
}

static bool await(bool ready(int), int self, int64_t spin_ns, int64_t patience_ns) {
  for (int64_t start = 0;;) {
    for (int spin = 0; spin < 32; spin++) {
      if (ready(self)) return true;
      relax();
    }
    int64_t now = now_ns();
    if (!start) start = now;
    if (now - start > patience_ns) return false;
    if (now - start > spin_ns) sched_yield();
  }
}

// The worker sets `asleep` and then looks at its share; the caller does the two in the other
// order. So at least one of them sees the other.
static void sleep_until_dealt(int self) {
  Thread* thread = &pool[self];
  pthread_mutex_lock(&thread->lock);
  atomic_store(&thread->asleep, true);
  if (!has_share(self)) pthread_cond_wait(&thread->wake, &thread->lock);
  atomic_store(&thread->asleep, false);
  pthread_mutex_unlock(&thread->lock);
}

static void wake(Thread* thread) {
  if (!atomic_load(&thread->asleep) || !atomic_exchange(&thread->asleep, false)) return;
  pthread_mutex_lock(&thread->lock);
  pthread_mutex_unlock(&thread->lock);
  pthread_cond_signal(&thread->wake);
}

static void* worker(void* argument) {
  int self = (int)(intptr_t)argument;
  for (;;) {
    if (await(has_share, self, WORKER_SPIN_NS, WORKER_AWAKE_NS))
      work(self, claim_and_run(self, self));
    else sleep_until_dealt(self);
  }
  return NULL;
}

// Where a thread cannot be started, the pool makes do with fewer.
static void start_workers(int threads) {
  sigset_t all, previous;
  sigfillset(&all);
  sigdelset(&all, SIGSEGV); // A kernel's own faults must still reach their handlers.
  sigdelset(&all, SIGBUS);
  sigdelset(&all, SIGFPE);
  sigdelset(&all, SIGILL);
  pthread_sigmask(SIG_SETMASK, &all, &previous);
  for (; started < threads; started++) {
    pthread_mutex_init(&pool[started].lock, NULL);
    pthread_cond_init(&pool[started].wake, NULL);
    pthread_t thread;
    if (pthread_create(&thread, NULL, worker, (void*)(intptr_t)started)) break;
    pthread_detach(thread);
  }
  pthread_sigmask(SIG_SETMASK, &previous, NULL);
}

static void share_out(Kernel* kernel, const int64_t* arguments, int64_t tasks, int threads) {
  if (threads > tasks) threads = (int)tasks;
  int chunks = tasks < threads * CHUNKS_PER_THREAD ? (int)tasks : threads * CHUNKS_PER_THREAD;
  job.kernel = kernel;
  job.arguments = arguments;
  job.tasks = tasks;
  job.chunks = chunks;
  atomic_store(&job.unfinished, chunks);
  for (int owner = 0; owner < threads; owner++) {
    Share share = {.word = 0};
    share.first = chunks * owner / threads;
    share.end = chunks * (owner + 1) / threads;
    share.threads = threads;
    atomic_store(&pool[owner].share, share.word);
  }
  for (int owner = 1; owner < threads; owner++)
    wake(&pool[owner]);
  work(0, threads);
  await(is_finished, 0, CALLER_SPIN_NS, INT64_MAX);
}

// `workspace` has `workspace_bytes` for each thread. `elapsed_ns`, unless null, receives each
// launch's time. Callers that want more than one thread take turns.
void farm_run(const Launch* launches, int64_t count, const int64_t* words, int64_t threads,
              char* workspace, int64_t workspace_bytes, int64_t* elapsed_ns) {
  bool pooled = threads > 1;
  if (pooled) {
    pthread_mutex_lock(&in_use);
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    if (started < threads) start_workers((int)threads);
    if (started < threads) threads = started;
    job.workspace = workspace;
    job.workspace_bytes = workspace_bytes;
  }
  for (int64_t i = 0; i < count; i++) {
    int64_t start = elapsed_ns ? now_ns() : 0;
    int64_t tasks = words[launches[i].at];
    const int64_t* arguments = words + launches[i].at + 1;
    if (tasks > 1 && threads > 1) share_out(launches[i].kernel, arguments, tasks, (int)threads);
    else if (tasks > 0) launches[i].kernel(arguments, 0, tasks, workspace);
    if (elapsed_ns) elapsed_ns[i] = now_ns() - start;
  }
  if (pooled) pthread_mutex_unlock(&in_use);
}

// A forked child has none of the workers, and starts its own when it first needs them.
static void forget_workers(void) {
  memset(pool, 0, started * sizeof *pool);
  started = 1;
  pthread_mutex_init(&in_use, NULL);
}

__attribute__((constructor)) static void watch_for_fork(void) {
  pthread_atfork(NULL, NULL, forget_workers);
}

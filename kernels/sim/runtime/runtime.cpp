// The simulated GPU, as a library. It is built once; libraries of kernels link to it when loaded.
//
// Its state is global, so the caller makes one call at a time.

#include <csignal>
#include <pthread.h>

#include "sim/runtime/banks.h"
#include "sim/runtime/copies.h"
#include "sim/runtime/format_1.h"
#include "sim/runtime/tma.h"
#include "sim/runtime/warpgroups.h"

namespace sim {

// Turns the signals that a kernel can still cause, for all the checks, into faults of its launch.
class SignalGuard {
public:
  SignalGuard() {
    owner = pthread_self();
    stack_t stack = {handler_stack, 0, sizeof handler_stack};
    sigaltstack(&stack, &saved_stack);
    struct sigaction action = {};
    action.sa_handler = handle;
    action.sa_flags = SA_ONSTACK | SA_NODEFER;
    for (int number : SIGNALS)
      sigaction(number, &action, &saved[number]);
  }

  ~SignalGuard() {
    for (int number : SIGNALS)
      sigaction(number, &saved[number], nullptr);
    sigaltstack(&saved_stack, nullptr);
  }

private:
  static void handle(int number) {
    if (!pthread_equal(pthread_self(), owner)) {
      sigaction(number, &saved[number], nullptr);
      raise(number);
    } else if (number == SIGFPE) {
      trap("divides an integer by zero, or the most negative one by -1");
    } else if (number == SIGILL) {
      // -fsanitize-undefined-trap-on-error makes an illegal instruction of each failed check.
      trap("overflows a signed integer");
    } else {
      trap("overflows its stack or touches unmapped memory (%s)", strsignal(number));
    }
  }

  static constexpr int SIGNALS[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL};
  static inline struct sigaction saved[NSIG];
  static inline stack_t saved_stack;
  static inline pthread_t owner;
  static inline char handler_stack[128 << 10];
};

// The instruction at which all of these threads wait, or null if one of their warps may yet be
// released by another block.
static const Instruction* meeting_point(Thread* first, int count) {
  for (int i = 0; i < count; i += launch.entry->warp_size)
    if (first[i].waits_at->execute) return nullptr;
  for (int i = 0; i < count; i += launch.entry->warp_size)
    require_convergence(first[i], *first);
  return first->waits_at;
}

static void pass_barrier(Thread* first, int count) {
  for (int i = 0; i < count; i += launch.threads) {
    enter_block(first[i].rank);
    forget_shared_accesses();
  }
  join_clocks(first, count);
  for (int i = 0; i < count; i++)
    first[i].waits_at = nullptr;
}

// Each warp goes as far as it can before the next one starts. Returns whether any moved.
static bool run_block(int rank) {
  Thread* block = block_threads(rank);
  enter_block(rank);
  bool moved = false;
  for (int first = 0; first < launch.threads; first += launch.entry->warp_size)
    moved |= run_warp(block + first, std::min(launch.threads - first, launch.entry->warp_size));
  if (meeting_point(block, launch.threads) == &BARRIER) pass_barrier(block, launch.threads);
  return moved;
}

static void run_cluster() {
  int count = launch.cluster * launch.threads;
  while (true) {
    bool moved = false;
    for (int rank = 0; rank < launch.cluster; rank++)
      moved |= run_block(rank);
    if (moved) continue;
    const Instruction* point = meeting_point(threads, count);
    if (point == &END) return require_remote_accesses_awaited();
    if (!point) {
      for (current = threads; !current->waits_at->execute;)
        current++;
      trap("is deadlocked: it waits at %s, and no warp can move", current->waits_at->name);
    }
    pass_barrier(threads, count);
  }
}

// A GPU promises no order. Going backwards shows up a kernel that counts on the obvious one.
static void run_blocks() {
  for (launch.first_block = launch.blocks; (launch.first_block -= launch.cluster) >= 0;) {
    if (is_skipped(launch.first_block / launch.cluster, launch.blocks / launch.cluster)) continue;
    for (int rank = 0; rank < launch.cluster; rank++) {
      enter_block(rank);
      memset(shared, POISON, shared_bytes);
      forget_shared_accesses();
    }
    forget_copies();
    forget_products();
    forget_mbarriers();
    start_threads();
    run_cluster();
  }
}

} // namespace sim

#pragma GCC visibility push(default)
extern "C" {

void* farm_sim_allocate(u64 bytes) { return sim::allocate(bytes); }

bool farm_sim_free(void* memory) { return sim::release(memory); }

void farm_sim_sample_blocks(bool samples) { sim::samples_blocks = samples; }

void farm_sim_count_lds_cycles(sim::LdsCycles* into) { sim::start_counting(into); }

bool farm_sim_is_allocated(u64 address, u64 bytes) {
  return sim::region_at(address).allows(address, bytes, sim::Access::write);
}

// The arguments are `count` words: the tensor maps, the buffers and the sizes. After them come the
// extents of the buffers.
// Returns what went wrong, or null. The text lasts until the next launch.
const char* farm_sim_launch(const void* exported, int blocks, int threads, int shared_bytes,
                            const u64* arguments, int count, int extents) {
  const sim::Entry entry = sim::upgraded_entry(exported);
  if (count != entry.words) return "the number of arguments is not the kernel's";
  if (blocks < 1 || threads < 1 || threads * entry.cluster > sim::MAX_THREADS ||
      entry.cluster > sim::MAX_CLUSTER || shared_bytes < 0 || shared_bytes > sim::MAX_SHARED_BYTES)
    return "the launch is outside the limits of any GPU";
  if (blocks % entry.cluster) return "the blocks do not make whole clusters";
  if (!sim::map_stacks()) return "there is no memory for the threads' stacks";
  sim::launch = {&entry, arguments, blocks, threads, entry.cluster, 0};
  sim::shared_bytes = shared_bytes;
  sim::grant_regions(reinterpret_cast<const sim::Extent*>(arguments + count), extents);
  sim::SignalGuard guard;
  if (sigsetjmp(sim::abandon_launch, 0)) return sim::fault;
  sim::run_blocks();
  return nullptr;
}
}
#pragma GCC visibility pop

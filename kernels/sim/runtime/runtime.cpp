// The simulated GPU, as a library. It is built once; libraries of kernels link to it when loaded.
//
// Its state is global, so the caller makes one call at a time.

#include <csignal>
#include <pthread.h>

#include "sim/runtime/copies.h"
#include "sim/runtime/instructions.h"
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
    for (int number : SIGNALS) sigaction(number, &action, &saved[number]);
  }

  ~SignalGuard() {
    for (int number : SIGNALS) sigaction(number, &saved[number], nullptr);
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

// A GPU promises no order. Going backwards shows up a kernel that counts on the obvious one.
static void run_blocks() {
  for (launch.block = launch.blocks - 1; launch.block >= 0; launch.block--) {
    if (is_skipped(launch.block, launch.blocks)) continue;
    memset(shared, POISON, shared_bytes);
    forget_copies();
    forget_products();
    start_threads();
    do forget_shared_accesses();
    while (run_to_barrier());
  }
}

} // namespace sim

#pragma GCC visibility push(default)
extern "C" {

void* farm_sim_allocate(u64 bytes) { return sim::allocate(bytes); }

bool farm_sim_free(void* memory) { return sim::release(memory); }

void farm_sim_sample_blocks(bool samples) { sim::samples_blocks = samples; }

bool farm_sim_is_allocated(u64 address, u64 bytes) {
  return sim::region_at(address).allows(address, bytes, sim::Access::write);
}

// After the `count` arguments come the extents of the first few, which are the buffers.
// Returns what went wrong, or null. The text lasts until the next launch.
const char* farm_sim_launch(const sim::Entry* entry, int blocks, int threads, int shared_bytes,
                            const u64* arguments, int count, int extents) {
  if (count != entry->arguments) return "the number of arguments is not the kernel's";
  if (blocks < 1 || threads < 1 || threads > sim::MAX_THREADS || shared_bytes < 0 ||
      shared_bytes > sim::MAX_SHARED_BYTES)
    return "the launch is outside the limits of any GPU";
  if (!sim::map_stacks()) return "there is no memory for the threads' stacks";
  sim::launch = {entry, arguments, blocks, threads, 0};
  sim::shared_bytes = shared_bytes;
  sim::grant_regions(reinterpret_cast<const sim::Extent*>(arguments + count), extents);
  sim::SignalGuard guard;
  if (sigsetjmp(sim::abandon_launch, 0)) return sim::fault;
  sim::run_blocks();
  return nullptr;
}
}
#pragma GCC visibility pop

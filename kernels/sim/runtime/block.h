// The threads of a cluster of blocks, which is usually a single block. Each thread is a fiber, and
// the lanes of a warp take turns from one warp instruction to the next.
#pragma once

#include <csetjmp>
#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>

#include "sim/interface.h"
#include "sim/runtime/fiber.h"

namespace sim {

constexpr int MAX_THREADS = 1024, MAX_CLUSTER = 2; // The threads are a whole cluster's.
constexpr int MAX_SHARED_BYTES = 256 << 10;
constexpr std::size_t STACK_BYTES = 256 << 10;

struct Thread;

struct Instruction {
  const char* name;
  void (*execute)(Thread* lanes);
  bool (*is_ready)(Thread* lanes); // for one that may have to wait for other warps
};

constexpr Instruction BARRIER = {"a barrier", nullptr};
constexpr Instruction CLUSTER_BARRIER = {"a cluster barrier", nullptr};
constexpr Instruction END = {"the end of the kernel", nullptr};

struct Thread {
  Fiber fiber;
  int index;
  int rank;                    // of its block in the cluster
  const Instruction* waits_at; // null if it is free to run
  void* operands;              // of a warp instruction
  const char* file;            // of a barrier
  int line;
};

struct Launch {
  const Entry* entry;
  const u64* arguments;
  int blocks;
  int threads;
  int cluster;     // blocks in each
  int first_block; // of the cluster that is running
};

static Launch launch;
static Thread threads[MAX_THREADS];
static Thread* current;
static Thread* warp_end;
static Fiber scheduler;
static char* stacks;

static sigjmp_buf abandon_launch;
static char fault[512];

// Ends the launch. Nothing on a fiber's stack has a destructor.
[[noreturn]] __attribute__((format(printf, 1, 2), cold)) static void trap(const char* format, ...) {
  int used = snprintf(fault, sizeof fault, "thread %d of block %d ", current->index, block_index());
  va_list values;
  va_start(values, format);
  vsnprintf(fault + used, sizeof fault - used, format, values);
  va_end(values);
  siglongjmp(abandon_launch, 1);
}

static bool map_stacks() {
  if (stacks) return true;
  void* memory = mmap(nullptr, MAX_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) return false;
  stacks = static_cast<char*>(memory);
  for (int i = 0; i < MAX_THREADS; i++)
    mprotect(stacks + i * STACK_BYTES, getpagesize(), PROT_NONE);
  return true;
}

static char* stack_of(const Thread& thread) { return stacks + (&thread - threads) * STACK_BYTES; }

static Thread* block_threads(int rank) { return threads + rank * launch.threads; }

static void wait_at(const Instruction& instruction, void* operands = nullptr) {
  Thread* self = current;
  self->waits_at = &instruction;
  self->operands = operands;
  if (self + 1 == warp_end) return self->fiber.switch_to(scheduler);
  current = self + 1;
  self->fiber.switch_to(current->fiber);
}

static void thread_body() {
  launch.entry->run(launch.entry->kernel, launch.arguments);
  wait_at(END);
}

static bool wait_together(const Thread& a, const Thread& b) {
  if (a.waits_at != b.waits_at) return false;
  if (a.waits_at != &BARRIER) return true;
  return a.line == b.line && (a.file == b.file || strcmp(a.file, b.file) == 0);
}

static void require_convergence(Thread& thread, const Thread& other) {
  if (wait_together(thread, other)) return;
  char places[2][160];
  const Thread* both[] = {&thread, &other};
  for (int i = 0; i < 2; i++) {
    const Thread& each = *both[i];
    int used = snprintf(places[i], sizeof places[i], "%s", each.waits_at->name);
    if (each.waits_at != &BARRIER) continue;
    const char* slash = strrchr(each.file, '/');
    snprintf(places[i] + used, sizeof places[i] - used, " (%s:%d)", slash ? slash + 1 : each.file,
             each.line);
  }
  current = &thread;
  trap("diverges: it is at %s while thread %d is at %s", places[0], other.index, places[1]);
}

static void count_bank_conflicts();

// Runs a warp until it has to wait for others or has ended. Returns whether it moved at all.
static bool run_warp(Thread* lanes, int count) {
  warp_end = lanes + count;
  for (bool moved = false;; moved = true) {
    current = lanes;
    if (const Instruction* at = lanes->waits_at) {
      if (!at->execute || (at->is_ready && !at->is_ready(lanes))) return moved;
      if (count < launch.entry->warp_size)
        trap("is at %s with %d of its warp's %d lanes", at->name, count, launch.entry->warp_size);
      at->execute(lanes);
    }
    current = lanes;
    scheduler.switch_to(lanes->fiber);
    for (int lane = 1; lane < count; lane++)
      require_convergence(lanes[lane], lanes[0]);
    count_bank_conflicts();
  }
}

static void start_threads() {
  for (int i = 0; i < launch.cluster * launch.threads; i++) {
    threads[i].index = i % launch.threads;
    threads[i].rank = i / launch.threads;
    threads[i].waits_at = nullptr;
    // Equal offsets would put the tops of all stacks in the same few cache sets.
    std::size_t stagger = i % 64 * 448;
    threads[i].fiber.prepare(stack_of(threads[i]), STACK_BYTES - stagger, thread_body);
  }
}

int thread_index() { return current->index; }
int block_index() { return launch.first_block + current->rank; }
int block_count() { return launch.blocks; }

void barrier(const char* file, int line) {
  current->file = file;
  current->line = line;
  wait_at(BARRIER);
}

void cluster_barrier() { wait_at(CLUSTER_BARRIER); }

} // namespace sim

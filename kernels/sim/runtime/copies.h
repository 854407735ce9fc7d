// cp.async. A copy spoils its destination at once and lands as late as it may: at the wait.
#pragma once

#include "sim/runtime/memory.h"

namespace sim {

struct Copy {
  void* destination;
  const void* source;
  int source_bytes;
  int group;
};

struct CopyQueue {
  std::vector<Copy> pending;
  int groups;
};

static CopyQueue copy_queues[MAX_THREADS];

static void forget_copies() {
  for (int i = 0; i < launch.cluster * launch.threads; i++)
    copy_queues[i].pending.clear(), copy_queues[i].groups = 0;
}

// In a kernel with mbarriers, a warp's copies are held to the order that they promise, as TMA's
// are. That check is by lines, so two warps must not fill parts of one.
static void check_destination(void* destination) {
  u64 offset = static_cast<char*>(destination) - shared;
  if (!clocks_run || offset % 16) return check<16, Access::write>(destination);
  int warp = warp_number(*current);
  note_copy(current->rank, offset, warp, own_clock()[warp]);
}

void cp_async_16(void* destination, const void* source, int source_bytes) {
  if (!is_shared(destination, 16)) trap("gives cp.async a destination outside shared memory");
  check_destination(destination);
  if (source_bytes) check<16, Access::read>(source);
  memset(destination, POISON, 16);
  CopyQueue& queue = copy_queues[current - threads];
  queue.pending.push_back({destination, source, source_bytes, queue.groups});
}

void cp_async_commit_group() { copy_queues[current - threads].groups++; }

void cp_async_wait_group(int pending) {
  CopyQueue& queue = copy_queues[current - threads];
  auto copy = queue.pending.begin();
  for (; copy != queue.pending.end() && copy->group < queue.groups - pending; ++copy) {
    check_destination(copy->destination);
    memset(copy->destination, 0, 16);
    if (copy->source_bytes) memcpy(copy->destination, copy->source, copy->source_bytes);
  }
  queue.pending.erase(queue.pending.begin(), copy);
}

} // namespace sim

// Lets the simulator run kernels over tensors of billions of elements, to test their indices.
#pragma once

#include <algorithm>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>

#include "arch/types.h"

namespace sim {

// An allocation of this size or more is mapped, and takes memory only where it is written.
constexpr u64 SPARSE_BYTES = 4 << 20;
constexpr u64 MAX_SPARSE_BYTES = u64{64} << 30;

// A file of SPARSE_BYTES bytes that all equal `fill`, or -1.
static int filled_file(int fill) {
  int file = memfd_create("unwritten device memory", MFD_CLOEXEC);
  if (file < 0) return -1;
  void* bytes = ftruncate(file, SPARSE_BYTES)
                    ? MAP_FAILED
                    : mmap(nullptr, SPARSE_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  if (bytes == MAP_FAILED) return close(file), -1;
  munmap(memset(bytes, fill, SPARSE_BYTES), SPARSE_BYTES);
  return file;
}

// Copy-on-write views of a file from `filled_file`, end to end. Returns null on failure.
static void* map_repeatedly(int file, u64 bytes) {
  if (bytes > MAX_SPARSE_BYTES) return nullptr;
  constexpr int FLAGS = MAP_PRIVATE | MAP_NORESERVE;
  void* memory = mmap(nullptr, bytes, PROT_NONE, FLAGS | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return nullptr;
  for (u64 start = 0; start < bytes; start += SPARSE_BYTES)
    if (mmap(static_cast<char*>(memory) + start, std::min(SPARSE_BYTES, bytes - start),
             PROT_READ | PROT_WRITE, FLAGS | MAP_FIXED, file, 0) == MAP_FAILED)
      return munmap(memory, bytes), nullptr;
  return memory;
}

static bool samples_blocks;

// With `samples_blocks`, a launch runs only its first two and last two blocks, where indices are
// extreme, and two between them.
static bool is_skipped(int block, int blocks) {
  return samples_blocks && block >= 2 && block < blocks - 2 && block != blocks / 2 &&
         block != blocks / 2 + blocks / 3;
}

} // namespace sim

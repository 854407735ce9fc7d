// Device memory, and the checks on each access: bounds, alignment, and races in shared memory.
#pragma once

#include <cstdlib>
#include <link.h>
#include <map>
#include <vector>

#include "sim/runtime/clocks.h"
#include "sim/runtime/sparse.h"

namespace sim {

// All ones is a NaN in every floating-point type.
constexpr int POISON = 0xff;
constexpr u64 ALIGNMENT = 256;

// Memory that a kernel may touch. A read may go on to the next multiple of ALIGNMENT, and an atomic
// update to the end of its word.
struct Region {
  u64 start;
  u64 size;
  u64 readable;
  bool is_writable;
  int argument;

  bool allows(u64 address, u64 bytes, Access access) const {
    u64 limit = access == Access::read    ? readable
                : !is_writable            ? 0
                : access == Access::write ? size
                                          : (size + 3) / 4 * 4;
    return address - start < limit && bytes <= limit - (address - start);
  }
};

// What the host knows of a buffer among a kernel's arguments.
struct Extent {
  u64 bytes;
  u64 is_written;
};

static std::map<u64, u64> allocations; // start to size
static std::vector<Region> regions;    // of the launch

static u64 padded(u64 bytes) { return (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT; }

static void* allocate(u64 bytes) {
  static const int poison = filled_file(POISON);
  if (padded(bytes) < bytes) return nullptr;
  bool is_sparse = bytes >= SPARSE_BYTES;
  void* memory =
      is_sparse ? map_repeatedly(poison, padded(bytes)) : aligned_alloc(ALIGNMENT, padded(bytes));
  if (!memory) return nullptr;
  allocations[reinterpret_cast<u64>(memory)] = bytes;
  return is_sparse ? memory : memset(memory, POISON, padded(bytes));
}

static bool release(void* memory) {
  auto allocation = allocations.extract(reinterpret_cast<u64>(memory));
  if (!allocation) return false;
  if (allocation.mapped() >= SPARSE_BYTES) munmap(memory, padded(allocation.mapped()));
  else free(memory);
  return true;
}

// The allocation that holds an address. Its region is empty if there is none.
static Region region_at(u64 address, int argument = -1) {
  auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return {};
  auto [start, size] = *--next;
  if (address - start >= padded(size)) return {};
  return {start, size, padded(size), true, argument};
}

// A kernel gets its buffers; or without extents, the allocations that its arguments point into.
static void grant_regions(const Extent* extents, int count) {
  regions.clear();
  int first = launch.entry->tensor_maps * sizeof(TensorMap) / 8;
  for (int i = 0; i < (count ? count : launch.entry->words - first); i++) {
    u64 address = launch.arguments[first + i];
    Region whole = region_at(address, i);
    if (!whole.readable) continue;
    if (!count) {
      regions.push_back(whole);
      continue;
    }
    u64 size = std::min(extents[i].bytes, whole.start + whole.readable - address);
    regions.push_back(
        {address, size, padded(address + size) - address, !!extents[i].is_written, i});
  }
}

// It may also read the data of its own library.
static bool grant_constants(u64 address) {
  auto visit = [](dl_phdr_info* library, std::size_t, void* wanted) {
    Region found = {};
    bool holds_kernel = false;
    for (int i = 0; i < library->dlpi_phnum; i++) {
      const auto& segment = library->dlpi_phdr[i];
      if (segment.p_type != PT_LOAD) continue;
      Region region = {library->dlpi_addr + segment.p_vaddr, 0, segment.p_memsz, false, -1};
      holds_kernel |= region.allows(reinterpret_cast<u64>(launch.entry->kernel), 1, Access::read);
      if (region.allows(*static_cast<u64*>(wanted), 1, Access::read)) found = region;
    }
    if (!holds_kernel || !found.readable) return 0;
    regions.push_back(found);
    return 1;
  };
  return dl_iterate_phdr(visit, &address);
}

// For each byte of shared memory, who has read it and who has written it since the last barrier.
enum Mark : u16 { NOBODY = 0, SEVERAL = 0x7fff, ATOMICALLY = 0x8000 }; // else the thread, plus 1

alignas(1024) static char shared_of[MAX_CLUSTER][MAX_SHARED_BYTES];
static u16 readers_of[MAX_CLUSTER][MAX_SHARED_BYTES], writers_of[MAX_CLUSTER][MAX_SHARED_BYTES];
static u64 shared_bytes;

// Those of the block that is running.
static char* shared;
static u16 *readers, *writers;

static void enter_block(int rank) {
  shared = shared_of[rank], readers = readers_of[rank], writers = writers_of[rank];
}

char* shared_memory() { return shared; }

// Where TMA and wgmma keep a byte of a tile whose rows have 32, 64 or 128 bytes.
static u64 swizzled(u64 offset, int row_bytes) {
  return offset ^ (offset / 128 % (row_bytes / 16) * 16);
}

static Region shared_region() {
  return {reinterpret_cast<u64>(shared), shared_bytes, shared_bytes, true, -1};
}

static void forget_shared_accesses() {
  memset(readers, 0, shared_bytes * sizeof *readers);
  memset(writers, 0, shared_bytes * sizeof *writers);
}

static const char* verb(Access access) {
  return access == Access::read ? "reads" : access == Access::write ? "writes" : "updates";
}

static bool is_another(u16 mark, u16 self) { return (mark != NOBODY) & (mark != self); }

static bool races(u16 reader, u16 writer, u16 self, Access access) {
  bool both_atomic = (access == Access::atomic) & (writer >= ATOMICALLY);
  return (is_another(writer & ~ATOMICALLY, self) & !both_atomic) |
         ((access != Access::read) & is_another(reader, self));
}

[[noreturn]] __attribute__((cold)) static void trap_race(u64 offset, Access access, u16 self) {
  while (!races(readers[offset], writers[offset], self, access))
    offset++;
  bool written = races(NOBODY, writers[offset], self, access);
  int other = written ? writers[offset] & ~ATOMICALLY : readers[offset];
  char who[32] = "another thread";
  if (other != SEVERAL) snprintf(who, sizeof who, "thread %d", other - 1);
  trap("races: it %s byte %llu of shared memory, which %s has %s since the last barrier",
       verb(access), offset, who, written ? "written" : "read");
}

// Without branches, so that the loops are vectorised.
__attribute__((always_inline)) inline void mark_shared(u64 offset, u64 bytes, Access access,
                                                       u16 self) {
  u16 raced = 0;
  for (u64 i = 0; i < bytes; i++)
    raced |= races(readers[offset + i], writers[offset + i], self, access);
  if (raced) trap_race(offset, access, self);
  u16* marks = (access == Access::read ? readers : writers) + offset;
  u16 how = access == Access::atomic ? ATOMICALLY : 0;
  for (u64 i = 0; i < bytes; i++)
    marks[i] = how | (is_another(marks[i] & ~ATOMICALLY, self) ? u16{SEVERAL} : self);
}

[[noreturn]] __attribute__((cold)) static void trap_bounds(u64 address, u64 bytes, Access access) {
  auto distance = [&](const Region& region) {
    return address < region.start ? region.start - address
                                  : address - std::min(address, region.start + region.size);
  };
  Region nearest = shared_region();
  for (const Region& region : regions)
    if (region.argument >= 0 && distance(region) < distance(nearest)) nearest = region;
  char what[48] = "shared memory";
  if (nearest.argument >= 0)
    snprintf(what, sizeof what, "%sargument %d", nearest.is_writable ? "" : "read-only ",
             nearest.argument);
  trap("is out of bounds: it %s %llu bytes at offset %lld of %s, which has %llu", verb(access),
       bytes, static_cast<i64>(address - nearest.start), what, nearest.size);
}

static void check_global(u64 address, u64 bytes, Access access) {
  for (const Region& region : regions)
    if (region.allows(address, bytes, access)) return;
  if (access != Access::read || !grant_constants(address)) trap_bounds(address, bytes, access);
}

static bool is_shared(const void* pointer, u64 bytes) {
  return shared_region().allows(reinterpret_cast<u64>(pointer), bytes, Access::read);
}

__attribute__((always_inline)) inline void check_access(const void* pointer, u64 bytes,
                                                        u64 alignment, Access access) {
  u64 address = reinterpret_cast<u64>(pointer);
  if (address - reinterpret_cast<u64>(stack_of(*current)) < STACK_BYTES) return;
  if (address % alignment)
    trap("is misaligned: it %s %llu bytes at %llu past a multiple of that", verb(access), bytes,
         address % alignment);
  if (!is_shared(pointer, bytes)) return check_global(address, bytes, access);
  u64 offset = static_cast<const char*>(pointer) - shared;
  mark_shared(offset, bytes, access, current->index + 1);
  if (clocks_run) note_use(offset);
}

template <int Bytes, Access How> void check(const void* address) {
  check_access(address, Bytes, Bytes, How);
}

void check_range(const void* address, u64 bytes, Access access) {
  check_access(address, bytes, 1, access);
}

#define FARM_CHECKS(bytes)                                                                         \
  template void check<bytes, Access::read>(const void*);                                           \
  template void check<bytes, Access::write>(const void*);                                          \
  template void check<bytes, Access::atomic>(const void*);
FARM_CHECKS(1)
FARM_CHECKS(2)
FARM_CHECKS(4)
FARM_CHECKS(8)
FARM_CHECKS(16)
#undef FARM_CHECKS

} // namespace sim

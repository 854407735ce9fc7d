// cp.async.bulk.tensor from global to shared memory, from the PTX ISA, for halves in rows of 32,
// 64 or 128 bytes with the swizzle of that width.
#pragma once

#include "sim/runtime/mbarriers.h"

namespace sim {

// Steps through the first element of each row of a box, in the order of shared memory.
class BoxCursor {
public:
  // `tap` is null unless the copy is in im2col mode.
  BoxCursor(const TensorMap& map, const int* start, const u16* tap)
      : map_(map), start_(start), tap_(tap) {
    std::copy_n(start, map.rank, at_);
    for (int axis = 1; tap && axis + 1 < map.rank; axis++)
      if (at_[axis] < map.lower_corner[axis - 1] || at_[axis] >= end_of_corners(axis))
        trap("starts an im2col copy outside the tensor map's bounding box");
  }

  int rows() const {
    int rows = map_.box[1];
    for (int axis = 2; !tap_ && axis < map_.rank; axis++)
      rows *= map_.box[axis];
    return rows;
  }

  // Elements outside the tensor are zero.
  void read_row(u16* row) const {
    std::fill_n(row, map_.box[0], 0);
    u64 address = map_.address;
    for (int axis = 1; axis < map_.rank; axis++) {
      int at = at_[axis] + (tap_ && axis + 1 < map_.rank ? tap_[axis - 1] : 0);
      if (at < 0 || at >= map_.sizes[axis]) return;
      address += at * map_.strides[axis - 1];
    }
    int first = std::max(at_[0], 0), end = std::min(at_[0] + map_.box[0], map_.sizes[0]);
    if (first >= end) return;
    check_global(address + 2 * first, 2 * (end - first), Access::read);
    std::copy_n(reinterpret_cast<const u16*>(address) + first, end - first, row + first - at_[0]);
  }

  // In im2col mode the rows are windows, whose corners go through the bounding box image by image.
  void advance() {
    int axis = 1;
    for (; axis + 1 < map_.rank; axis++) {
      at_[axis] += tap_ ? map_.window_strides[axis - 1] : 1;
      if (at_[axis] < (tap_ ? end_of_corners(axis) : start_[axis] + map_.box[axis])) return;
      at_[axis] = tap_ ? map_.lower_corner[axis - 1] : start_[axis];
    }
    at_[axis]++;
  }

private:
  int end_of_corners(int axis) const { return map_.sizes[axis] + map_.upper_corner[axis - 1]; }

  const TensorMap& map_;
  const int* start_;
  const u16* tap_;
  int at_[5];
};

void tma_load(void* to, const TensorMap& map, u64* mbarrier, int blocks, int rank, const int* at,
              const u16* tap) {
  if (rank != map.rank || (tap != nullptr) != map.is_im2col)
    trap("starts a TMA copy whose rank or mode is not its tensor map's");
  if (at[0] % 8) trap("is misaligned: its TMA copy does not start at a multiple of 16 bytes");
  if (blocks > launch.cluster) trap("multicasts to more blocks than its cluster has");
  int row_bytes = 2 * map.box[0], bytes = BoxCursor(map, at, tap).rows() * row_bytes;
  if (!is_shared(to, bytes)) trap_bounds(reinterpret_cast<u64>(to), bytes, Access::write);
  u64 start = static_cast<char*>(to) - shared;
  if (start % 1024) trap("is misaligned: its TMA copy goes to byte %llu of shared memory", start);

  for (int block = 0; block < blocks; block++) {
    int target = blocks == 1 ? current->rank : block;
    Mbarrier& barrier = mbarrier_at(mbarrier, target);
    BoxCursor cursor(map, at, tap);
    for (u64 offset = start; offset < start + bytes; offset += row_bytes, cursor.advance()) {
      if (offset % LINE_BYTES == 0)
        note_copy(target, offset, clock_entry(barrier), barrier.phases + 1);
      u16 row[LINE_BYTES / 2];
      cursor.read_row(row);
      for (int chunk = 0; chunk < row_bytes / 16; chunk++)
        memcpy(shared_of[target] + swizzled(offset + chunk * 16, row_bytes), row + chunk * 8, 16);
    }
    barrier.pending_bytes -= bytes;
    complete_if_done(barrier);
  }
}

} // namespace sim

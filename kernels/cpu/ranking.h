// The best few of a stream of keys, and greedy suppression of boxes.
#ifndef KERNELS_CPU_RANKING_H
#define KERNELS_CPU_RANKING_H

#include "ordering.h"

// The lower key is the better, and of equal keys the lower index.
typedef struct {
  u64 key, index;
} Entry;

// Holds the best `capacity` entries so far. Once it is full it is a heap with the worst on top, so
// that most of a long stream is turned away by one comparison.
typedef struct {
  Entry* entries;
  ix capacity, count;
} Ranking;

DEVICE int precedes(Entry a, Entry b) {
  return (a.key < b.key) | ((a.key == b.key) & (a.index < b.index));
}

// Puts `entry` in place of the one at `at`, or below it.
static inline void sink(Entry* heap, ix count, ix at, Entry entry) {
  for (ix child; (child = 2 * at + 1) < count; at = child) {
    child += child + 1 < count && precedes(heap[child], heap[child + 1]);
    if (precedes(heap[child], entry)) break;
    heap[at] = heap[child];
  }
  heap[at] = entry;
}

static inline void make_heap(Entry* entries, ix count) {
  for (ix at = count / 2; at-- > 0;)
    sink(entries, count, at, entries[at]);
}

// Indices must rise from call to call, and the capacity must not be zero.
DEVICE void offer(Ranking* best, u64 key, ix index) {
  Entry entry = {key, (u64)index};
  if (best->count < best->capacity) {
    best->entries[best->count++] = entry;
    if (best->count == best->capacity) make_heap(best->entries, best->count);
  } else if (key < best->entries[0].key) {
    sink(best->entries, best->count, 0, entry);
  }
}

static inline void heap_sort(Entry* entries, ix count) {
  make_heap(entries, count);
  for (ix last = count - 1; last > 0; last--) {
    Entry moved = entries[last];
    entries[last] = entries[0];
    sink(entries, last, 0, moved);
  }
}

// Returns the pivot's place. Each entry is swapped whichever side it is on: that needs no branch.
static inline ix partition(Entry* entries, ix count, ix pivot_at) {
  Entry pivot = entries[pivot_at];
  entries[pivot_at] = entries[count - 1];
  ix better = 0;
  for (ix i = 0; i < count - 1; i++) {
    Entry entry = entries[i];
    entries[i] = entries[better], entries[better] = entry;
    better += precedes(entry, pivot);
  }
  entries[count - 1] = entries[better], entries[better] = pivot;
  return better;
}

// Short parts, and those that `tries` pivots have not made short, are left to the heap.
static inline void quick_sort(Entry* entries, ix count, int tries) {
  for (; count > 4 && tries > 0; tries--) {
    ix split = partition(entries, count, (u64)(count + tries) * 0x9e3779b97f4a7c15ull % count);
    quick_sort(entries, split, tries - 1);
    entries += split + 1, count -= split + 1;
  }
  heap_sort(entries, count);
}

// Leaves the entries best first.
DEVICE void settle(Ranking* best) { quick_sort(best->entries, best->count, 64); }

// The boxes kept so far: four rows of `capacity` coordinates, so that tests against them vectorise.
typedef struct {
  float* sides;
  ix capacity, count;
} Kept;

// Keeps `box` unless it overlaps a kept one by more than `threshold`. Returns whether it did.
static inline int try_to_keep(Kept* kept, Box box, float threshold) {
  enum { RUN = 64 };
  float *top = kept->sides, *left = top + kept->capacity;
  float *bottom = left + kept->capacity, *right = bottom + kept->capacity;
  for (ix first = 0; first < kept->count; first += RUN) {
    ix end = first + RUN < kept->count ? first + RUN : kept->count;
    int suppressed = 0;
#pragma omp simd reduction(| : suppressed)
    for (ix i = first; i < end; i++)
      suppressed |= overlap_of((Box){top[i], left[i], bottom[i], right[i]}, box) > threshold;
    if (suppressed) return 0;
  }
  ix at = kept->count++;
  top[at] = box.top, left[at] = box.left, bottom[at] = box.bottom, right[at] = box.right;
  return 1;
}

#endif

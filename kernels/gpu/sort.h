// The k best of each row, in order: radix selection, a bitonic sort of tiles, and merges.
#pragma once

#include "gpu/scan.h"
#include "ordering.h"

// The lower key is the better, and of equal keys the lower index. So no two entries are equal.
template <class Key> struct alignas(2 * sizeof(Key)) Entry {
  Key key;
  ix index;

  DEVICE bool operator<(const Entry& other) const {
    return (key < other.key) | ((key == other.key) & (index < other.index));
  }
};

// The k best keys are those whose `known` bits are under `prefix`, and the first `ties` whose
// `known` bits equal it.
template <class Key> struct Cut {
  Key known, prefix;
  ix ties;
};

constexpr int DIGIT_BITS = 11;
// After the memory of `block_scan`, a selection has an int for each value of a digit, and three
// more.
constexpr int SELECT_BYTES = SCAN_BYTES + sizeof(int) * ((1 << DIGIT_BITS) + 3);

// Narrows the cut by a digit in each pass over the entries.
template <int THREADS, class Key, class Load> DEVICE Cut<Key> find_cut(Load load, ix count, ix k) {
  constexpr int BINS = 1 << DIGIT_BITS, OWN = BINS / THREADS;
  int* bins = reinterpret_cast<int*>(shared_memory() + SCAN_BYTES);
  int* found = bins + BINS;
  int own = thread_index() * OWN;
  Cut<Key> cut = {0, 0, k};
  for (int top = 8 * sizeof(Key), tied = count; top > 0 && tied > cut.ties; top -= DIGIT_BITS) {
    int shift = top > DIGIT_BITS ? top - DIGIT_BITS : 0;
    UNROLL for (int i = 0; i < OWN; i++)
      bins[own + i] = 0;
    barrier();
    _Pragma("unroll 4") for (ix i = thread_index(); i < count; i += THREADS) {
      Key key = load(i).key;
      if ((key & cut.known) == cut.prefix) atomic_add(&bins[key >> shift & (BINS - 1)], 1);
    }
    barrier();
    int sum = 0;
    UNROLL for (int i = 0; i < OWN; i++)
      sum += bins[own + i];
    int before = block_sum<THREADS>(sum).before;
    UNROLL for (int i = 0; i < OWN; before += bins[own + i++])
      if (before < cut.ties && cut.ties <= before + bins[own + i])
        found[0] = own + i, found[1] = before, found[2] = bins[own + i];
    barrier();
    cut = {cut.known | (Key)(BINS - 1) << shift, cut.prefix | (Key)found[0] << shift,
           cut.ties - found[1]};
    tied = found[2];
  }
  return cut;
}

// Copies the k best of `count` entries in the order in which they come. `to` may be their source.
template <int THREADS, class Key, class Load>
DEVICE void select_best(Load load, ix count, ix k, Entry<Key>* to) {
  Cut<Key> cut = find_cut<THREADS, Key>(load, count, k);
  ix better = 0, tied = 0;
  for (ix start = 0; start < count; start += THREADS) {
    ix i = start + thread_index();
    Entry<Key> entry = i < count ? load(i) : Entry<Key>{};
    bool is_better = i < count && (entry.key & cut.known) < cut.prefix;
    bool is_tied = i < count && (entry.key & cut.known) == cut.prefix;
    Scanned<int> both = block_sum<THREADS>(is_better | is_tied << 16);
    ix tied_before = tied + (both.before >> 16);
    if (is_better || (is_tied && tied_before < cut.ties))
      to[better + (both.before & 0xffff) + smaller(tied_before, cut.ties)] = entry;
    better += both.total & 0xffff, tied += both.total >> 16;
  }
}

// A block leaves the k best of one segment of a row. Each row of `candidates` has `stride` entries.
template <int THREADS, class Key, class KeyAt>
DEVICE void select_in_segments(KeyAt key, ix length, ix each, ix k, Entry<Key>* candidates,
                               ix stride) {
  Segment part(length, each);
  auto load = [=](ix i) { return Entry<Key>{key(part.row, part.first + i), part.first + i}; };
  select_best<THREADS>(load, part.count, k, candidates + part.row * stride + part.number * k);
}

// A block moves the k best of a row of candidates to its front.
template <int THREADS, class Key> DEVICE void select_in_rows(Entry<Key>* rows, ix stride, ix k) {
  Entry<Key>* row = rows + block_index() * stride;
  select_best<THREADS>([=](ix i) { return row[i]; }, stride, k, row);
}

// Where sorted runs go: to `entries` for another merge or, once a run is its whole row, to `best`.
template <class Key> struct Sorted {
  Entry<Key>* entries;
  i64* best;
  ix length, k;

  DEVICE void put(ix row, ix rank, i64 run, Entry<Key> entry) const {
    if (run < length) entries[row * length + rank] = entry;
    else if (rank < k) best[row * k + rank] = entry.index;
  }
};

// Sorts each run of `width` entries in shared memory. `width` is a power of two.
template <int THREADS, class Key> DEVICE void bitonic_sort(Entry<Key>* tile, int count, int width) {
  for (int size = 2; size <= width; size *= 2) {
    for (int step = size / 2; step > 0; step /= 2) {
      for (int pair = thread_index(); pair < count / 2; pair += THREADS) {
        int low = 2 * pair - (pair & (step - 1));
        int high = low ^ (2 * step == size ? size - 1 : step);
        Entry<Key> a = tile[low], b = tile[high];
        if (b < a) tile[low] = b, tile[high] = a;
      }
      barrier();
    }
  }
}

// Rows are cut into runs of TILE entries, and a block sorts `each` runs: many, if rows are short.
template <int THREADS, int TILE, class Key, class Load>
DEVICE void sort_runs(Load load, ix rows, ix each, Sorted<Key> to) {
  Entry<Key>* tile = reinterpret_cast<Entry<Key>*>(shared_memory());
  int bits = 0;
  while (1 << bits < smaller(to.length, TILE))
    bits++;
  ix in_row = (to.length - 1) / TILE + 1, first = block_index() * each;
  int count = smaller(each, rows * in_row - first) << bits;
  auto visit = [=](auto action) {
    for (int i = thread_index(); i < count; i += THREADS) {
      ix run = first + (i >> bits);
      action(tile[i], run / in_row, run % in_row * TILE + (i & ((1 << bits) - 1)));
    }
  };
  visit([=](Entry<Key>& entry, ix row, ix at) {
    entry = at < to.length ? load(row, at) : Entry<Key>{~(Key)0, 0x7fffffff};
  });
  barrier();
  bitonic_sort<THREADS>(tile, count, 1 << bits);
  visit([=](Entry<Key>& entry, ix row, ix at) {
    if (at < to.length) to.put(row, at, TILE, entry);
  });
}

// Merges each WAYS sorted runs. A thread finds its entry's rank by a binary search in each of them.
template <int THREADS, int WAYS, class Key>
DEVICE void merge_runs(const Entry<Key>* from, ix rows, ix run, Sorted<Key> to) {
  i64 unit = (i64)block_index() * THREADS + thread_index(), merged = (i64)run * WAYS;
  if (unit >= (i64)rows * to.length) return;
  ix row = (ix)unit / to.length, at = (ix)unit % to.length;
  ix first = at / run / WAYS * WAYS * run, rank = first;
  const Entry<Key>* entries = from + row * to.length;
  Entry<Key> entry = entries[at];
  for (i64 start = first; start < first + merged && start < to.length; start += run) {
    ix low = 0, high = smaller(run, to.length - start);
    while (low < high) {
      ix middle = (low + high) / 2;
      if (entries[start + middle] < entry) low = middle + 1;
      else high = middle;
    }
    rank += low;
  }
  to.put(row, rank, merged, entry);
}

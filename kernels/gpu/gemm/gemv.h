// A GEMM with a few rows, as in decoding, whose time is that of reading B once. Nothing is reused
// across threads, so B goes straight to registers and no tile is staged in shared memory.
#pragma once

#include "gpu/gemm/epilogue_hook.h"
#include "gpu/gemm/mma.h"
#include "gpu/gemm/operand.h"

// Adds up each of COUNT values over the warp, and gives lane l the total of value l % COUNT.
// Each exchange halves the values that a lane keeps, so it takes about COUNT shuffles in all.
template <int COUNT, class T> DEVICE T warp_reduce_scatter(T (&values)[COUNT], int lane) {
  static_assert(COUNT <= WARP_SIZE && (COUNT & (COUNT - 1)) == 0, "each lane ends with one value");
  UNROLL for (int kept = COUNT / 2; kept > 0; kept /= 2) {
    UNROLL for (int i = 0; i < COUNT / 2; i++)
      if (i < kept) {
        T low = values[i], high = values[i + kept];
        values[i] = (lane & kept ? high : low) + shuffle_xor(lane & kept ? low : high, kept);
      }
  }
  T total = values[0];
  UNROLL for (int step = COUNT; step < WARP_SIZE; step *= 2)
    total += shuffle_xor(total, step);
  return total;
}

// The ROWS x COLUMNS results that a block computes. Its warps share K, and each leaves its partial
// sums in shared memory. A prologue has left A there too.
template <int ROWS_, int COLUMNS_, int THREADS_, bool HAS_PROLOGUE_> struct GemvTile {
  static constexpr bool HAS_PROLOGUE = HAS_PROLOGUE_;
  static constexpr int ROWS = ROWS_, COLUMNS = COLUMNS_, THREADS = THREADS_;
  static constexpr int COUNT = ROWS * COLUMNS, WARPS = THREADS / WARP_SIZE;
  static_assert(COUNT <= THREADS, "the epilogue has a thread for each result");
  int m, n, chunks; // K is `chunks` 16-byte chunks of A.
  int batch, row, column;

  DEVICE GemvTile(int m, int n, int chunks) : m(m), n(n), chunks(chunks) {
    u32 across = u32(n + COLUMNS - 1) / COLUMNS, down = u32(m + ROWS - 1) / ROWS;
    u32 block = block_index();
    row = block % down * ROWS, column = block / down % across * COLUMNS;
    batch = block / down / across;
  }

  // Rows past the end repeat the last one, and what is computed from them is dropped.
  template <class Source>
  DEVICE auto load(const Source& source, int at, int rows, int chunk) const {
    auto offset = source.of_row(batch, smaller(at, rows - 1)).offset;
    return load_pack<16 / sizeof *source.data>(
        source.data + (offset + source.of_chunk(chunk).offset), chunk < chunks);
  }

  // Where this warp's sums go, row by row. A kernel may compute several products.
  template <class Sum> static DEVICE Sum* partial_sums(int product) {
    u32 warp = (u32)thread_index() / WARP_SIZE;
    return reinterpret_cast<Sum*>(shared_memory()) + (product * WARPS + warp) * COUNT;
  }

  // The first stage of the hook, in the threads that will finish LANES neighbouring results each.
  template <int LANES, class Hook> DEVICE LoadedHook<Hook> load_epilogue(Hook hook) const {
    LoadedHook<Hook> loaded;
    u32 result = thread_index() * LANES;
    if (exists(result))
      loaded.set(hook(batch, row + result / COLUMNS, (column + result % COLUMNS) / LANES));
    return loaded;
  }

  // After a barrier, adds up the warps' sums and gives them to the hook. A result goes to the same
  // thread in each product, so a later hook can load what an earlier one stored there.
  template <int LANES, class Product, class Loaded>
  DEVICE void finish(const Product&, int product, const Loaded& loaded) const {
    typedef typename Product::Sum Sum;
    u32 result = thread_index() * LANES;
    if (!exists(result)) return;
    const Sum* sums = reinterpret_cast<Sum*>(shared_memory()) + product * WARPS * COUNT + result;
    Pack<Sum, LANES> total = {};
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
      UNROLL for (int lane = 0; lane < LANES; lane++)
        total.v[lane] += sums[warp * COUNT + lane];
    }
    loaded.finish(total);
  }

  DEVICE bool exists(u32 result) const {
    return result < COUNT && row + int(result / COLUMNS) < m && column + int(result % COLUMNS) < n;
  }
};

// A product starts its first loads of B when it is constructed, which for a weight is while the
// previous kernel is still running. `multiply` leaves the warp's partial sums in shared memory.
//
// Here B is dense. A thread takes whole chunks of K, and has a load in flight for each column.
template <class Tile, class B> struct DenseProduct {
  typedef typename AccumulatorOf<typename B::Element>::Type Sum;
  static constexpr int CHUNK = 16 / sizeof(typename B::Element), COLUMNS = Tile::COLUMNS;
  B b;
  Pack<typename B::Element, CHUNK> from_b[COLUMNS];

  DEVICE DenseProduct(const Tile& tile, const B& b) : b(b) {
    UNROLL for (int j = 0; j < COLUMNS; j++)
      from_b[j] = tile.load(b, tile.column + j, tile.n, thread_index());
  }

  template <class A> DEVICE void multiply(const Tile& tile, const A& a, int product) {
    Sum sums[Tile::COUNT] = {};
    ROLLED for (int chunk = thread_index(); chunk < tile.chunks; chunk += Tile::THREADS) {
      Pack<typename A::Element, CHUNK> from_a[Tile::ROWS];
      UNROLL for (int i = 0; i < Tile::ROWS; i++)
        from_a[i] = tile.load(a, tile.row + i, tile.m, chunk);
      UNROLL for (int j = 0; j < COLUMNS; j++) {
        UNROLL for (int e = 0; e < CHUNK; e++) {
          UNROLL for (int i = 0; i < Tile::ROWS; i++)
            sums[i * COLUMNS + j] += widen(from_a[i].v[e]) * widen(from_b[j].v[e]);
        }
        from_b[j] = tile.load(b, tile.column + j, tile.n, chunk + Tile::THREADS);
      }
    }
    u32 lane = (u32)thread_index() % WARP_SIZE;
    Sum total = warp_reduce_scatter(sums, lane);
    if (lane < Tile::COUNT) Tile::template partial_sums<Sum>(product)[lane] = total;
  }
};

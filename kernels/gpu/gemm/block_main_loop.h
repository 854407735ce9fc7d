// The main loop for a B of quantised blocks on NVIDIA. The codes reach shared memory as they are,
// and the MMA layer of `block_mma.h` decodes them into its registers.
#pragma once

#include "arch/registers.h"
#include "gpu/gemm/block_operand.h"
#include "gpu/gemm/main_loop.h"

// ROWS rows of A, in panels of 128 bytes of K, which is the longest row that wgmma reads.
template <class T, int ROWS> struct PanelledTile {
  typedef SharedTile<T, 128> Panel;
  static constexpr int CHUNK = Panel::CHUNK;
  char* start;

  // In bytes, from the start to element `k` of the first row.
  static DEVICE u32 offset(u32 k) { return k / Panel::K * ROWS * 128 + k % Panel::K * sizeof(T); }

  DEVICE T* at(u32 row, u32 k, int below = 0) const {
    return Panel{start + k / Panel::K * ROWS * 128}.at(row, k % Panel::K, below);
  }
};

// DEPTH elements of K for COLUMNS columns of B. It is laid out as an operand with a single panel.
template <class B, int COLUMNS, int DEPTH> struct PackedTile {
  static constexpr int BLOCK = B::BLOCK < DEPTH && B::BLOCKS > 1 ? B::BLOCK : DEPTH;
  static_assert(DEPTH % BLOCK == 0 && (B::BLOCK % BLOCK == 0 || B::BLOCKS == 1));
  typedef typename B::template Part<DEPTH, BLOCK, COLUMNS> Operand;
  typedef typename B::Scale Scale;
  typedef typename B::Zeros::Stored Zero;
  static constexpr int ZEROS = B::Zeros::IS_CODEBOOK  ? 1 << B::BITS
                               : B::Zeros::ARE_STORED ? Operand::BLOCKS * COLUMNS
                                                      : 0;
  static constexpr int SCALES_START = Operand::WORDS * COLUMNS * 4;
  static constexpr int ZEROS_START = SCALES_START + Operand::BLOCKS * COLUMNS * sizeof(Scale);
  static constexpr int BYTES = ZEROS_START + ZEROS * sizeof(Zero);
  char* start;

  DEVICE u32* words() const { return reinterpret_cast<u32*>(start); }
  DEVICE Scale* scales() const { return reinterpret_cast<Scale*>(start + SCALES_START); }
  DEVICE Zero* zeros() const { return reinterpret_cast<Zero*>(start + ZEROS_START); }

  // What lies from this column and this element of K on. The codes after `k` must not reach the
  // next block, unless `k` starts one.
  DEVICE Operand from(u32 column, u32 k) const {
    u32 block = k / BLOCK * COLUMNS + column;
    return {words() + k / B::PER_WORD * COLUMNS + column, scales() + block,
            zeros() + (B::Zeros::ARE_STORED ? block : 0)};
  }
};

template <class B, int COLUMNS, int DEPTH, int THREADS> class PackedTileLoader {
  typedef PackedTile<B, COLUMNS, DEPTH> Tile;

public:
  DEVICE PackedTileLoader(int first, int count)
      : first_(first), last_panel_(u32(count - 1) / B::PANEL) {}

  // Past the end of K, the codes and the scales are zeros.
  DEVICE void load(const B& b, Tile tile, u32 k_tile) const {
    constexpr int WORDS = Tile::Operand::WORDS, BLOCKS = Tile::Operand::BLOCKS;
    u32 block = k_tile * DEPTH / B::BLOCK;
    copy_rows<WORDS>(tile.words(), b.words, k_tile * WORDS, B::WORDS);
    copy_rows<BLOCKS>(tile.scales(), b.scales, block, B::BLOCKS);
    if constexpr (B::Zeros::ARE_STORED) copy_rows<BLOCKS>(tile.zeros(), b.zeros, block, B::BLOCKS);
    if constexpr (B::Zeros::IS_CODEBOOK)
      for_each_chunk<THREADS, 1, Tile::ZEROS, float>(
          [&](u32, u32 code) { copy16(tile.zeros() + code, b.zeros + code, true); });
  }

private:
  // The source has `count` rows. Panels past the last repeat it, and their results are dropped.
  template <int ROWS, class Element>
  DEVICE void copy_rows(Element* to, const Element* from, u32 first, u32 count) const {
    for_each_chunk<THREADS, ROWS, COLUMNS, Element>([&](u32 row, u32 column) {
      u32 panel = smaller((first_ + column) / B::PANEL, last_panel_);
      u32 place = B::place(panel * B::PANEL + (first_ + column) % B::PANEL, first + row, count);
      copy16(to + row * COLUMNS + column, from + place, first + row < count);
    });
  }

  u32 first_, last_panel_;
};

// Like `Multistage`, but the copies are left to four producer warps, which come last in the block.
// The consumers have the weights to decode, and issuing copies would hold them up.
template <int STAGES_, int MMA_IN_FLIGHT> struct PackedMultistage {
  static constexpr int STAGES = STAGES_, AHEAD = STAGES - 1 - MMA_IN_FLIGHT;
  static constexpr int PRODUCER_THREADS = 4 * WARP_SIZE;

  // The tiles of A come first in shared memory, so that all of them are aligned as wgmma needs.
  template <class Config, class B> struct Stage {
    static constexpr int DEPTH = Config::TILE_K_BYTES / sizeof(typename B::Element);
    typedef PackedTile<B, Config::TILE_N, DEPTH> TileOfB;
    static constexpr int A_BYTES = Config::TILE_M * Config::TILE_K_BYTES;
    PanelledTile<typename B::Element, Config::TILE_M> a;
    TileOfB b;

    DEVICE explicit Stage(u32 step)
        : a{shared_memory() + step % STAGES * A_BYTES},
          b{shared_memory() + STAGES * A_BYTES + step % STAGES * TileOfB::BYTES} {}
  };

  template <class Config, class B>
  static constexpr int STAGE_BYTES = Stage<Config, B>::A_BYTES + Stage<Config, B>::TileOfB::BYTES;

  template <class Config, bool B_IS_WEIGHT, class A, class B, class Warp, class Mma, class Epilogue>
  static DEVICE void run(const A& a, const B& b, BlockWork work, const Warp& warp, Mma& mma,
                         Epilogue& epilogue) {
    static_assert(B_IS_WEIGHT && Config::WARPS_M == 1, "each weight is decoded once");
    if (warp_uniform(warp.warp) >= Config::WARPS) return produce<Config, Mma>(a, b, work, epilogue);
    constexpr int WARP_K = Stage<Config, B>::DEPTH / Config::WARPS_K;
    u32 first = Config::WARPS_K > 1 ? warp_uniform(warp.k_slice) * WARP_K : 0;
    grid_dependency_sync();
    epilogue.load_early();
    ROLLED for (int step = 0; step < work.k_tiles; step++) {
      Stage<Config, B> stage(step);
      barrier_between_roles();
      mma.template multiply_add<WARP_K>(stage.a, stage.b.from(warp.column, first), first,
                                        warp.lane);
      mma.template wait<MMA_IN_FLIGHT>();
    }
    mma.template wait<0>();
  }

private:
  template <class Config, class Mma, class A, class B, class Epilogue>
  static DEVICE void produce(const A& a, const B& b, BlockWork work, Epilogue& epilogue) {
    typedef Stage<Config, B> StageOf;
    auto [batch, row, column] = work.tile;
    TileLoader<Config::TILE_M, Config::TILE_K_BYTES, PRODUCER_THREADS, A> a_loader(a, batch, row,
                                                                                   work.m);
    PackedTileLoader<B, Config::TILE_N, StageOf::DEPTH, PRODUCER_THREADS> b_loader(column, work.n);
    auto load_a = [&](int step) {
      a_loader.load(a, StageOf(step).a, work.first_k_tile + step, work.end_chunk);
    };
    auto load_b = [&](int step) { b_loader.load(b, StageOf(step).b, work.first_k_tile + step); };

    ROLLED for (int step = 0; step < smaller(AHEAD, work.k_tiles); step++)
      load_b(step);
    grid_dependency_sync();
    ROLLED for (int step = 0; step < AHEAD; step++) {
      if (step < work.k_tiles) load_a(step);
      copy_commit();
    }
    epilogue.load_early();
    ROLLED for (int step = 0; step < work.k_tiles; step++) {
      copy_wait<AHEAD - 1>();
      Mma::fence_tiles();
      barrier_between_roles();
      if (step + AHEAD < work.k_tiles) load_a(step + AHEAD), load_b(step + AHEAD);
      copy_commit();
    }
  }
};

// softmax(score(Q K)) V without storing the scores: each wave takes 16 queries through the keys,
// a tile at a time, and rescales its sums whenever a row's maximum grows.
//
// The scores pass through shared memory. That costs little beside the exponentials, and makes this
// independent of how any card lays out its fragments.
#pragma once

#include "gpu/gemm/epilogue.h"
#include "gpu/gemm/mma.h"
#include "gpu/gemm/tile_loader.h"

// DEPTH and WIDTH are those of Q and of V. `score(batch, query, run, products)` turns a run of
// LANES products into logits, and LANES divides `keys`.
template <int WAVES, int KEYS, int DEPTH, int WIDTH, int LANES, bool ZERO_IF_MASKED, class Q,
          class K, class V, class Score, class Epilogue>
DEVICE void attention(Q q, K k, V v, int queries, int keys, Score score, Epilogue epilogue) {
  typedef MatrixCore<half> Core;
  constexpr int THREADS = WAVES * WAVE, ROWS = WAVES * 16;
  constexpr int ROW_BYTES = DEPTH > 64 || WIDTH > 64 ? 256 : 128;
  constexpr int STEPS = (DEPTH + 15) / 16, ACROSS = (WIDTH + 15) / 16;
  constexpr int SHARERS = WAVE / 16, MINE = KEYS / SHARERS, STRIDE = KEYS + 4;
  constexpr float LOG2_E = 1.44269504f;
  typedef SharedTile<half, ROW_BYTES> Rows;

  u32 down = (u32)(queries + ROWS - 1) / ROWS;
  int row = (u32)block_index() % down * ROWS, batch = (u32)block_index() / down;
  u32 lane = (u32)thread_index() % WAVE, wave = (u32)thread_index() / WAVE;
  // In the softmax a lane has MINE neighbouring keys of one query.
  u32 my_row = lane % 16, my_keys = lane / 16 * MINE;
  int query = smaller(row + wave * 16 + my_row, queries - 1);

  // The probabilities take the place of Q, which moves into registers.
  Rows q_tile{shared_memory()};
  Rows p_tile = q_tile.from_row(wave * 16);
  auto k_tile = [&](u32 step) { return q_tile.from_row(ROWS + step % 2 * 2 * KEYS); };
  auto v_tile = [&](u32 step) { return k_tile(step).from_row(KEYS); };
  float* products = reinterpret_cast<float*>(q_tile.from_row(ROWS + 4 * KEYS).start);
  products += wave * 16 * STRIDE;
  auto fetch = [&](int step) {
    typedef TileLoader<KEYS, ROW_BYTES, THREADS, K> Keys;
    typedef TileLoader<KEYS, ROW_BYTES, THREADS, V> Values;
    if (step * KEYS < keys) {
      Keys(k, batch, step * KEYS, keys).load(k, k_tile(step), 0, DEPTH / 8);
      Values(v, batch, step * KEYS, keys).load(v, v_tile(step), 0, WIDTH / 8);
    }
    copy_commit();
  };

  grid_dependency_sync();
  TileLoader<ROWS, ROW_BYTES, THREADS, Q>(q, batch, row, queries).load(q, q_tile, 0, DEPTH / 8);
  fetch(0);
  fetch(1);
  copy_wait<1>();
  barrier();
  typename Core::A my_q[STEPS];
  UNROLL for (int i = 0; i < STEPS; i++)
    my_q[i] = Core::load_a([&](int r, int c) { return p_tile.at(r, i * 16 + c); }, lane);

  WarpMma<half, 16, ACROSS * 16> out;
  const float minus_infinity = bits_f32(0xff800000u);
  float largest = minus_infinity, total = 0;
  ROLLED for (int step = 0; step * KEYS < keys; step++) {
    WarpMma<half, 16, KEYS> raw;
    UNROLL for (int i = 0; i < STEPS; i++)
      UNROLL for (int j = 0; j < KEYS / 16; j++) {
        auto at = [&](int r, int c) { return k_tile(step).from_row(j * 16).at(r, i * 16 + c); };
        Core::multiply_add(raw.accumulators[0][j], my_q[i], Core::load_b(at, lane));
      }
    raw.store(products, STRIDE, lane);
    barrier();

    float logits[MINE], before = largest;
    UNROLL for (int i = 0; i < MINE; i += 8) {
      auto eight = load_pack<8>(products + my_row * STRIDE + my_keys + i);
      UNROLL for (int j = 0; j < 8; j += LANES) {
        int key = step * KEYS + my_keys + i + j;
        Pack<float, LANES> run;
        UNROLL for (int l = 0; l < LANES; l++) run.v[l] = eight.v[j + l];
        score(batch, query, (u32)smaller(key, keys - LANES) / LANES, run);
        UNROLL for (int l = 0; l < LANES; l++) {
          logits[i + j + l] = key < keys ? run.v[l] : minus_infinity;
          largest = fmaxf(largest, logits[i + j + l]);
        }
      }
    }
    UNROLL for (int by = 16; by < WAVE; by *= 2) largest = fmaxf(largest, shuffle_xor(largest, by));
    float base = largest == minus_infinity ? 0 : largest;
    float fading = fast_exp2((before - base) * LOG2_E);
    total *= fading;
    UNROLL for (int i = 0; i < MINE; i += 8) {
      Pack<half, 8> weights;
      UNROLL for (int l = 0; l < 8; l++) {
        float weight = fast_exp2((logits[i + l] - base) * LOG2_E);
        total += weight;
        weights.v[l] = float_to_half(weight);
      }
      store_pack(p_tile.at(my_row, my_keys + i), weights);
    }
    out.scale_rows(fading, lane);
    barrier();

    UNROLL for (int i = 0; i < KEYS; i += 16) {
      auto weights = Core::load_a([&](int r, int c) { return p_tile.at(r, i + c); }, lane);
      UNROLL for (int j = 0; j < ACROSS; j++) {
        auto at = [&](int r, int c) { return v_tile(step).from_row(i).at(r, j * 16 + c); };
        Core::multiply_add(out.accumulators[0][j], weights, Core::load_b_transposed(at, lane));
      }
    }
    copy_wait<0>();
    barrier();
    fetch(step + 2);
  }

  UNROLL for (int by = 16; by < WAVE; by *= 2) total += shuffle_xor(total, by);
  out.scale_rows(total == 0 && (ZERO_IF_MASKED || keys == 0) ? 0 : 1 / total, lane);
  constexpr int COLUMNS = ACROSS * 16;
  float* staged = reinterpret_cast<float*>(k_tile(0).start);
  out.store(staged + wave * 16 * (COLUMNS + STAGING_PAD), COLUMNS + STAGING_PAD, lane);
  barrier();
  for (int i = thread_index(); i < smaller(ROWS, queries - row) * (WIDTH / 8); i += THREADS) {
    int down = i / (WIDTH / 8), vector = i % (WIDTH / 8);
    auto sums = load_pack<8>(staged + down * (COLUMNS + STAGING_PAD) + vector * 8);
    epilogue(batch, row + down, vector, sums);
  }
}

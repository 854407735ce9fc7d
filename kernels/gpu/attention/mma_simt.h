// Attention's two products with ordinary multiply-adds. See mma.h for the interface.
//
// Eight neighbouring lanes share each row. In the first product each of them has every eighth key,
// and in the second one chunk of each panel of V. They pass the weights around with shuffles.
#pragma once

#include "gpu/attention/mma.h"
#include "gpu/gemm/mma.h"

namespace attention {

template <class Config> struct SimtMma : SynchronousMma {
  static_assert(!Config::Q_IN_REGISTERS, "a lane needs whole rows of Q");
  typedef typename Config::ValueTile ValueTile;
  typedef Pack<typename ValueTile::Element, ValueTile::CHUNK> Chunk;
  static constexpr int CHUNK = ValueTile::CHUNK, ROW_STEP = WARP_SIZE / 8;
  static constexpr int ROWS_PER_LANE = Config::GROUP_M / ROW_STEP;
  static constexpr int KEY_RUN = 1, KEYS_PER_LANE = Config::TILE_N / 8;
  static constexpr int CHANNELS_PER_LANE = ValueTile::PANELS * CHUNK;

  float scores[ROWS_PER_LANE][KEYS_PER_LANE], weights[ROWS_PER_LANE][KEYS_PER_LANE];
  float outputs[ROWS_PER_LANE][CHANNELS_PER_LANE] = {};

  DEVICE float& score(int r, int k) { return scores[r][k]; }
  DEVICE float& output(int r, int c) { return outputs[r][c]; }
  static DEVICE int row_of(int r) { return r * ROW_STEP + lane_index() / 8; }
  static DEVICE int first_key() { return lane_index() % 8; }
  static constexpr int key_offset(int k) { return k * 8; }

  template <class Combine> static DEVICE float reduce_row(float x, Combine combine) {
    return all_reduce<8>(x, combine);
  }

  DEVICE void multiply_keys(typename Config::QueryTile q, typename Config::KeyTile k) {
    UNROLL for (auto& row : scores) {
      UNROLL for (float& each : row)
        each = 0;
    }
    ROLLED for (u32 chunk = 0; chunk < Config::QK_SIZE / CHUNK; chunk++) {
      int panel = chunk / 8, channel = chunk % 8 * CHUNK;
      Chunk keys[KEYS_PER_LANE];
      UNROLL for (int j = 0; j < KEYS_PER_LANE; j++)
        keys[j] = load_pack<CHUNK>(k.panel(panel).at(first_key(), channel, key_offset(j)));
      UNROLL for (int r = 0; r < ROWS_PER_LANE; r++) {
        Chunk query = load_pack<CHUNK>(q.panel(panel).at(row_of(0), channel, r * ROW_STEP));
        UNROLL for (int e = 0; e < CHUNK; e++) {
          UNROLL for (int j = 0; j < KEYS_PER_LANE; j++)
            scores[r][j] += widen(query.v[e]) * widen(keys[j].v[e]);
        }
      }
    }
  }

  template <class Weight> DEVICE void set_weights(Weight weight) {
    UNROLL for (int r = 0; r < ROWS_PER_LANE; r++) {
      UNROLL for (int k = 0; k < KEYS_PER_LANE; k++)
        weights[r][k] = weight(r, k);
    }
  }

  DEVICE void multiply_values(ValueTile v) {
    ROLLED for (int owner = 0; owner < 8; owner++) {
      UNROLL for (int k = 0; k < KEYS_PER_LANE; k++) {
        Chunk values[ValueTile::PANELS];
        UNROLL for (int panel = 0; panel < ValueTile::PANELS; panel++)
          values[panel] = load_pack<CHUNK>(v.panel(panel).at(owner, own_channel(), key_offset(k)));
        UNROLL for (int r = 0; r < ROWS_PER_LANE; r++) {
          float weight = shuffle(weights[r][k], lane_index() / 8 * 8 + owner);
          UNROLL for (int c = 0; c < CHANNELS_PER_LANE; c++)
            outputs[r][c] += weight * widen(values[c / CHUNK].v[c % CHUNK]);
        }
      }
    }
  }

  DEVICE OutputRun output_run(int r, int index) { return consecutive_outputs(*this, r, index); }
  static DEVICE int channel_of_run(int index) {
    int c = index * OUTPUT_RUN;
    return c / CHUNK * 8 * CHUNK + own_channel() + c % CHUNK;
  }

private:
  static DEVICE int own_channel() { return lane_index() % 8 * CHUNK; }
};

} // namespace attention

// Attention's two products on mma.sync. See mma.h for the interface.
#pragma once

#include "gpu/attention/nvidia_layout.h"

namespace attention {

template <class Config> struct WarpMma : SynchronousMma, NvidiaLayout {
  typedef typename Config::ValueTile::Element Element;
  typedef MmaAtom<Element> Atom;
  static constexpr int STRIPS = Config::GROUP_M / 16, KEY_BLOCKS = Config::TILE_N / 16;
  static constexpr int QK_STEPS = (Config::QK_SIZE + 15) / 16;
  static constexpr int V_BLOCKS = (Config::V_SIZE + 15) / 16;
  static constexpr int ROWS_PER_LANE = 2 * STRIPS, KEYS_PER_LANE = 4 * KEY_BLOCKS;
  static constexpr int CHANNELS_PER_LANE = 4 * V_BLOCKS;

  typename Atom::A queries[STRIPS][QK_STEPS], weights[STRIPS][KEY_BLOCKS];
  typename Atom::C scores[STRIPS][KEY_BLOCKS], outputs[STRIPS][V_BLOCKS] = {};

  DEVICE float& score(int r, int k) { return scores[r / 2][k / 4].v[item(r % 2, k % 4)]; }
  DEVICE float& output(int r, int c) { return outputs[r / 2][c / 4].v[item(r % 2, c % 4)]; }
  static DEVICE int row_of(int r) { return r * 8 + lane_index() / 4; }

  DEVICE void load_queries(typename Config::QueryTile q) {
    UNROLL for (int step = 0; step < QK_STEPS; step++)
      load_query_step(q, step);
  }

  DEVICE void multiply_keys(typename Config::QueryTile q, typename Config::KeyTile k) {
    UNROLL for (int step = 0; step < QK_STEPS; step++) {
      if (!Config::Q_IN_REGISTERS) load_query_step(q, step);
      UNROLL for (int j = 0; j < KEY_BLOCKS; j++) {
        auto panel = k.from_row(j * 16).panel(step / 4);
        auto at = [&](int r, int c) { return panel.at(r, step % 4 * 16 + c); };
        typename Atom::B keys = Atom::load_b(at, lane_index());
        UNROLL for (int i = 0; i < STRIPS; i++) {
          if (step == 0) scores[i][j] = {};
          Atom::multiply_add(scores[i][j], queries[i][step], keys);
        }
      }
    }
  }

  template <class Weight> DEVICE void set_weights(Weight weight) {
    UNROLL for (int i = 0; i < STRIPS; i++)
      pack_strip<Element>(weights[i], 2 * i, weight);
  }

  DEVICE void multiply_values(typename Config::ValueTile v) {
    UNROLL for (int step = 0; step < KEY_BLOCKS; step++) {
      UNROLL for (int j = 0; j < V_BLOCKS; j++) {
        auto panel = v.from_row(step * 16).panel(j / 4);
        auto at = [&](int r, int c) { return panel.at(r, j % 4 * 16 + c); };
        typename Atom::B values = Atom::load_b_transposed(at, lane_index());
        UNROLL for (int i = 0; i < STRIPS; i++)
          Atom::multiply_add(outputs[i][j], weights[i][step], values);
      }
    }
  }

  DEVICE OutputRun output_run(int r, int index) { return exchange_run(*this, r, index); }

private:
  DEVICE void load_query_step(typename Config::QueryTile q, int step) {
    UNROLL for (int i = 0; i < STRIPS; i++) {
      auto panel = q.from_row(i * 16).panel(step / 4);
      auto at = [&](int r, int c) { return panel.at(r, step % 4 * 16 + c); };
      queries[i][step] = Atom::load_a(at, lane_index());
    }
  }
};

} // namespace attention

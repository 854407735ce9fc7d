// Attention's two products on AMD's MFMA and WMMA. See mma.h for the interface.
//
// In these instructions a lane holds one column of the accumulator, and one column of B. So the
// products are computed transposed, as K Q' and V' P'. A lane then has a single query, and the
// scores that it holds are the very elements that it must supply to the second product.
#pragma once

#include "gpu/attention/mma.h"

namespace attention {

// Calls `multiply(i, load(i))` for each i under COUNT, with the loads AHEAD steps early. Left to
// itself, the compiler either waits for each load at once or issues so many that registers spill.
template <int COUNT, int AHEAD, class Load, class Multiply>
DEVICE void pipeline_reads(Load load, Multiply multiply) {
  decltype(load(0)) loaded[COUNT];
  UNROLL for (int i = 0; i < COUNT + AHEAD; i++) {
    if (i < COUNT) loaded[i] = load(i);
    keep_reads_and_products_in_order();
    if (i >= AHEAD) multiply(i - AHEAD, loaded[i - AHEAD]);
    keep_reads_and_products_in_order();
  }
}

template <class Config> struct TransposedMma : SynchronousMma {
  typedef typename Config::ValueTile::Element Element;
  typedef MmaAtom<Element> Atom;
  typedef typename Atom::A Fragment;
  // Of a block of 16 x 16, a lane has COUNT accumulators and DEPTH elements of each operand. On
  // RDNA 3 both halves of a warp hold the whole operand.
  static constexpr int COUNT = Atom::COUNT, DEPTH = sizeof(Fragment) / 2;
  static constexpr bool IS_DUPLICATED = DEPTH > COUNT;
  static constexpr bool IS_SHORT_OF_REGISTERS = IS_DUPLICATED && Config::V_SIZE > 128;
  // Where a fragment has only 8 bytes, one read of shared memory serves two instructions.
  static constexpr int STEPS_PER_READ = DEPTH == 4 ? 2 : 1, READ_CHANNELS = 16 * STEPS_PER_READ;
  static constexpr int QK_READS = (Config::QK_SIZE + READ_CHANNELS - 1) / READ_CHANNELS;
  // A lane reads V_RUN neighbouring channels of V at once, and gives one to each of V_RUN blocks.
  static constexpr int V_RUN = Config::V_SIZE % 64 || IS_SHORT_OF_REGISTERS ? 2 : 4;
  static constexpr int V_READS = (Config::V_SIZE + 16 * V_RUN - 1) / (16 * V_RUN);
  static constexpr int ROWS_PER_LANE = Config::GROUP_M / 16, KEY_BLOCKS = Config::TILE_N / 16;
  static constexpr int KEY_RUN = 4, KEYS_PER_LANE = KEY_BLOCKS * COUNT;
  static constexpr int CHANNELS_PER_LANE = V_READS * V_RUN * COUNT;

  struct Read {
    Fragment steps[STEPS_PER_READ];
  };

  struct ValueRows {
    isa::Words<V_RUN / 2> of_key[DEPTH];
  };
  // The reads of shared memory that are in flight while another is multiplied. Wide fragments leave
  // registers for fewer.
  static constexpr int K_READS_AHEAD = IS_SHORT_OF_REGISTERS ? 0 : IS_DUPLICATED ? 1 : 2;
  static constexpr int V_READS_AHEAD = DEPTH == 4 ? 1 : 0;

  Read queries[ROWS_PER_LANE][QK_READS];
  Fragment weights[ROWS_PER_LANE][KEY_BLOCKS];
  typename Atom::C scores[ROWS_PER_LANE][KEY_BLOCKS], outputs[ROWS_PER_LANE][V_READS][V_RUN] = {};

  DEVICE float& score(int r, int k) { return scores[r][k / COUNT].v[k % COUNT]; }
  DEVICE float& output(int r, int c) {
    return outputs[r][c / V_RUN / COUNT][c % V_RUN].v[c / V_RUN % COUNT];
  }
  static DEVICE int row_of(int r) { return r * 16 + lane_index() % 16; }
  static DEVICE int first_key() { return lane_index() / 16 * COUNT; }
  static constexpr int key_offset(int k) { return k / COUNT * 16 + k % COUNT; }

  template <class Combine> static DEVICE float reduce_row(float x, Combine combine) {
    UNROLL for (int by = 16; by < WARP_SIZE; by *= 2)
      x = combine(x, shuffle_xor(x, by));
    return x;
  }

  DEVICE void load_queries(typename Config::QueryTile q) {
    UNROLL for (int read = 0; read < QK_READS; read++)
      load_query_read(q, read);
  }

  DEVICE void multiply_keys(typename Config::QueryTile q, typename Config::KeyTile k) {
    auto load = [&](int i) DEVICE_LAMBDA {
      int read = i / KEY_BLOCKS, j = i % KEY_BLOCKS;
      if (!Config::Q_IN_REGISTERS && j == 0) load_query_read(q, read);
      return read_channels(k.from_row(j * 16), row_of_a(), read);
    };
    pipeline_reads<QK_READS * KEY_BLOCKS, K_READS_AHEAD>(load, [&](int i, Read keys) DEVICE_LAMBDA {
      int read = i / KEY_BLOCKS, j = i % KEY_BLOCKS;
      UNROLL for (int step = 0; step < STEPS_PER_READ; step++)
        UNROLL
        for (int r = 0; r < ROWS_PER_LANE; r++) {
          if (read == 0 && step == 0) scores[r][j] = {};
          Atom::multiply_add(scores[r][j], keys.steps[step], queries[r][read].steps[step]);
        }
    });
  }

  template <class Weight> DEVICE void set_weights(Weight weight) {
    UNROLL for (int r = 0; r < ROWS_PER_LANE; r++) {
      UNROLL for (int j = 0; j < KEY_BLOCKS; j++) {
        UNROLL for (int i = 0; i < COUNT / 2; i++) {
          float low = weight(r, j * COUNT + 2 * i), high = weight(r, j * COUNT + 2 * i + 1);
          u32 own = pack_weights<Element>(low, high);
          if constexpr (IS_DUPLICATED) {
            u32 other = shuffle_xor(own, 16);
            weights[r][j].v[i] = lane_index() < 16 ? own : other;
            weights[r][j].v[COUNT / 2 + i] = lane_index() < 16 ? other : own;
          } else {
            weights[r][j].v[i] = own;
          }
        }
      }
    }
  }

  DEVICE void multiply_values(typename Config::ValueTile v) {
    auto load = [&](int i) DEVICE_LAMBDA {
      int channel = i % V_READS * 16 * V_RUN;
      auto panel = v.from_row(i / V_READS * 16).panel(channel / 64);
      ValueRows rows;
      UNROLL for (int k = 0; k < DEPTH; k++) {
        Element* from = panel.at(lane_group() * DEPTH, channel % 64 + row_of_a() * V_RUN, k);
        rows.of_key[k] = isa::lds_read<isa::Words<V_RUN / 2>>(from);
      }
      return rows;
    };
    auto multiply = [&](int i, const ValueRows& rows) DEVICE_LAMBDA {
      UNROLL for (int c = 0; c < V_RUN; c++) {
        Fragment values;
        UNROLL for (int k = 0; k < DEPTH; k += 2)
          values.v[k / 2] =
              join_halves(rows.of_key[k].v[c / 2], rows.of_key[k + 1].v[c / 2], c % 2);
        UNROLL for (int r = 0; r < ROWS_PER_LANE; r++)
          Atom::multiply_add(outputs[r][i % V_READS][c], values, weights[r][i / V_READS]);
      }
    };
    pipeline_reads<KEY_BLOCKS * V_READS, V_READS_AHEAD>(load, multiply);
  }

  DEVICE OutputRun output_run(int r, int index) { return consecutive_outputs(*this, r, index); }
  static DEVICE int channel_of_run(int index) {
    constexpr int NEIGHBOURS = COUNT * V_RUN;
    int c = index * OUTPUT_RUN;
    return c / NEIGHBOURS * 16 * V_RUN + lane_index() / 16 * NEIGHBOURS + c % NEIGHBOURS;
  }

private:
  // Which part of an operand's K this lane holds.
  static DEVICE int lane_group() { return IS_DUPLICATED ? 0 : lane_index() / 16; }

  // The row of A that this lane supplies. RDNA 3 deals the accumulator's rows to the halves of the
  // warp in turn. Interleaving A's rows undoes that, and leaves each lane with neighbouring ones.
  static DEVICE int row_of_a() {
    int row = lane_index() % 16;
    return IS_DUPLICATED ? row % 2 * 8 + row / 2 : row;
  }

  // Q and K are read alike, so the order of the channels within a read does not matter.
  template <class Source> static DEVICE Read read_channels(Source tile, int row, int read) {
    constexpr int WORDS = DEPTH / 2;
    int channel = read * READ_CHANNELS;
    Read result;
    UNROLL for (int word = 0; word < STEPS_PER_READ * WORDS; word += 4) {
      Element* from = tile.panel(channel / 64).at(row, channel % 64 + lane_group() * 8 + word * 2);
      auto chunk = isa::lds_read<isa::Words<4>>(from);
      UNROLL for (int i = 0; i < 4; i++)
        result.steps[(word + i) / WORDS].v[(word + i) % WORDS] = chunk.v[i];
    }
    return result;
  }

  DEVICE void load_query_read(typename Config::QueryTile q, int read) {
    UNROLL for (int r = 0; r < ROWS_PER_LANE; r++)
      queries[r][read] = read_channels(q.from_row(r * 16), lane_index() % 16, read);
  }
};

} // namespace attention

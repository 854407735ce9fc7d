// Hopper's persistent, warp-specialised main loop, after FlashAttention-3.
//
// A block is GROUPS consumer warpgroups and then one producer warpgroup. Of the producer's warps,
// two copy Q and one loads K and V by TMA, and they run ahead into the block's next work. The
// consumers take turns on the tensor cores. In its turn, each starts the first product of one tile
// and the second product of the tile before, and it computes the softmax during the others' turns.
#pragma once

#include "gpu/attention/mma_warpgroup.h"
#include "gpu/attention/query_rows.h"
#include "gpu/gemm/operand.h"
#include "gpu/gemm/pipeline.h"

namespace attention {

// K or V. Its tensor map has the axes (channel, key, three batch axes from the innermost), and a
// box of one panel of a tile.
struct TmaHeads {
  const TensorMap* map;
  u32 inner_batches, middle_batches;

  template <class Tile> DEVICE void load(Tile tile, u64* barrier, u32 batch, int first_key) const {
    int inner = batch % inner_batches, middle = batch / inner_batches % middle_batches;
    int outer = batch / inner_batches / middle_batches;
    UNROLL for (int panel = 0; panel < Tile::PANELS; panel++)
      isa::tma_load<1>(tile.panel(panel).start, map, barrier,
                       {panel * 64, first_key, inner, middle, outer});
  }
};

// One warp's place in a ring of tiles. It either fills them or reads them.
template <class Tile, int STAGES> struct TileRing {
  char (*stages)[Tile::BYTES];
  Pipeline<STAGES, 1>& pipeline;
  PipelineState<STAGES> at = {};

  DEVICE Tile wait_until_full() {
    pipeline.consumer_wait(at);
    return {stages[at.stage]};
  }
  DEVICE void release() {
    pipeline.consumer_release(at, lane_index());
    at.advance();
  }

  DEVICE void load(const TmaHeads& source, int batch, int first_key) {
    pipeline.producer_acquire(at);
    if (isa::elect_one())
      source.load(Tile{stages[at.stage]}, pipeline.producer_expect(at, Tile::BYTES), batch,
                  first_key);
    at.advance();
  }

  // The rows of Q may be in any order in memory, as those of grouped heads are, so THREADS threads
  // copy them without TMA.
  template <int THREADS, class Source>
  DEVICE void copy(const Source& source, int batch, int first, int count) {
    pipeline.producer_acquire(at);
    AsyncCopyLoader<Tile, THREADS>::fetch_slowly(source, batch, first, count, {stages[at.stage]});
    copy_commit();
    copy_wait<0>();
    fence_async_shared();
    isa::mbarrier_arrive(pipeline.full + at.stage);
    at.advance();
  }
};

template <class Config, int Q_STAGES, int STAGES> struct WarpSpecializedStorage {
  static constexpr int Q_COPYING_THREADS = 2 * WARP_SIZE;
  typedef typename Config::QueryTile QueryTile;
  typedef typename Config::KeyTile KeyTile;
  typedef typename Config::ValueTile ValueTile;

  char q[Q_STAGES][QueryTile::BYTES], k[STAGES][KeyTile::BYTES], v[STAGES][ValueTile::BYTES];
  Pipeline<Q_STAGES, 1> q_pipeline;
  Pipeline<STAGES, 1> k_pipeline, v_pipeline;
  OrderBarrier<Config::GROUPS> order;

  DEVICE void initialize() {
    q_pipeline.initialize(4 * Config::GROUPS, Q_COPYING_THREADS);
    k_pipeline.initialize(4 * Config::GROUPS);
    v_pipeline.initialize(4 * Config::GROUPS);
    order.initialize();
    fence_async_shared();
  }

  DEVICE TileRing<QueryTile, Q_STAGES> queries() { return {q, q_pipeline}; }
  DEVICE TileRing<KeyTile, STAGES> keys() { return {k, k_pipeline}; }
  DEVICE TileRing<ValueTile, STAGES> values() { return {v, v_pipeline}; }
};

template <class Config, class Storage, class Problem, class Q>
DEVICE void produce_queries(Storage& shared, const Problem& problem, const Q& q) {
  auto queries = shared.queries();
  for_each_work<Config>(problem, [&](const Work& work) DEVICE_LAMBDA {
    if (work.tiles > 0)
      queries.template copy<Storage::Q_COPYING_THREADS>(q, work.batch, work.first_query,
                                                        problem.queries);
  });
}

template <class Config, class Storage, class Problem>
DEVICE void produce_keys_and_values(Storage& shared, const Problem& problem, TmaHeads k,
                                    TmaHeads v) {
  auto keys = shared.keys();
  auto values = shared.values();
  for_each_work<Config>(problem, [&](const Work& work) DEVICE_LAMBDA {
    // V is one tile behind K, as it is in the consumers.
    ROLLED for (int i = 0; i <= work.tiles; i++) {
      int first_key = (work.first_tile + i) * Config::TILE_N;
      if (i < work.tiles) keys.load(k, work.batch, first_key);
      if (i > 0) values.load(v, work.batch, first_key - Config::TILE_N);
    }
  });
}

template <class Config, class Storage, class Problem, class Epilogue>
DEVICE void consume(Storage& shared, int consumer, const Problem& problem, Epilogue epilogue) {
  auto queries = shared.queries();
  auto keys = shared.keys();
  auto values = shared.values();
  int turns = 0;
  for_each_work<Config>(problem, [&](const Work& work) DEVICE_LAMBDA {
    QueryRows<Config, Problem> rows(problem, work);
    if (work.tiles > 0) {
      rows.find_key_ranges();
      auto own_queries = queries.wait_until_full().from_row(consumer * Config::GROUP_M);
      auto first_keys = keys.wait_until_full();
      shared.order.wait(consumer, turns++);
      rows.mma.multiply_keys(own_queries, first_keys);
      shared.order.pass_on(consumer, lane_index());
      rows.mma.wait();
      keys.release();

      ROLLED for (int i = 0;; i++) {
        bool is_last = i + 1 == work.tiles;
        if (is_last) queries.release();
        rows.compute_weights(i);
        if (is_last) break;
        auto key_tile = keys.wait_until_full();
        auto value_tile = values.wait_until_full();
        shared.order.wait(consumer, turns++);
        rows.mma.multiply_keys(own_queries, key_tile);
        rows.mma.multiply_values(value_tile);
        shared.order.pass_on(consumer, lane_index());
        rows.mma.wait();
        keys.release();
        values.release();
      }

      rows.mma.multiply_values(values.wait_until_full());
      rows.mma.wait();
      values.release();
    }
    rows.store_result(epilogue);
  });
}

template <class Config, int Q_STAGES, int STAGES, int SHARED_BYTES, class Problem, class Q,
          class Epilogue>
DEVICE void warp_specialized(const Problem& problem, Q q, TmaHeads k, TmaHeads v,
                             Epilogue epilogue) {
  typedef WarpSpecializedStorage<Config, Q_STAGES, STAGES> Storage;
  static_assert(SHARED_BYTES >= sizeof(Storage), "the launch has too little shared memory");
  // A multiprocessor has 512 registers for each thread of a warpgroup, to share among the groups.
  constexpr int PRODUCER_REGISTERS = Config::GROUPS == 2 ? 40 : 32;
  constexpr int CONSUMER_REGISTERS = Config::GROUPS == 2 ? 232 : 160;
  static_assert(Config::GROUPS == 2 || Config::GROUPS == 3, "no share of the registers is set");

  auto& shared = *reinterpret_cast<Storage*>(shared_memory());
  int warp = warp_uniform((u32)thread_index() / WARP_SIZE),
      producer_warp = warp - 4 * Config::GROUPS;
  if (thread_index() == 0) {
    isa::prefetch_tensor_map(k.map);
    isa::prefetch_tensor_map(v.map);
    shared.initialize();
  }
  barrier();
  grid_dependency_sync();

  if (producer_warp >= 0) {
    isa::setmaxnreg_decrease<PRODUCER_REGISTERS>();
    if (producer_warp < Storage::Q_COPYING_THREADS / WARP_SIZE)
      produce_queries<Config>(shared, problem, q);
    else if (producer_warp == 3) produce_keys_and_values<Config>(shared, problem, k, v);
  } else {
    isa::setmaxnreg_increase<CONSUMER_REGISTERS>();
    consume<Config>(shared, warp / 4, problem, epilogue);
  }
}

} // namespace attention

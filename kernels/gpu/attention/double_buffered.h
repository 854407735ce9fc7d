// The portable main loop: S = Q K', the softmax, and O += P V, with two stages of K and V that all
// of the block's threads fill.
//
// A warp or warpgroup does those steps one after the other. Its softmax overlaps the products of
// the others on the multiprocessor, so configurations are sized to keep several resident.
#pragma once

#include "gpu/attention/query_rows.h"
#include "gpu/gemm/operand.h"

namespace attention {

template <class Config, template <class, int> class Loader_, class K, class V>
class DoubleBufferedLoop {
  typedef typename Config::Mma Mma;
  typedef typename Config::QueryTile QueryTile;
  typedef typename Config::KeyTile KeyTile;
  typedef typename Config::ValueTile ValueTile;
  template <class Tile> using Loader = Loader_<Tile, Config::GROUPS * Mma::THREADS>;

  static constexpr bool IS_ASYNCHRONOUS = Loader<KeyTile>::IS_ASYNCHRONOUS;

  // Shared memory has two stages of K, then two of V. If Q stays there, it comes last. If it moves
  // to registers, it borrows the space that is the last to be filled.
  static constexpr int V_START = 2 * KeyTile::BYTES, V_END = V_START + 2 * ValueTile::BYTES;
  static constexpr int Q_START = !Config::Q_IN_REGISTERS ? V_END
                                 : IS_ASYNCHRONOUS       ? V_START + ValueTile::BYTES
                                                         : 0;
  static constexpr int Q_END = Q_START + QueryTile::BYTES;

public:
  static constexpr int SHARED_BYTES = Q_END > V_END ? Q_END : V_END;

  DEVICE DoubleBufferedLoop(const AttentionSettings& sizes, const Work& work, K k, V v)
      : sizes_(sizes), work_(work), k_(k), v_(v) {}

  template <class Q, class Rows> DEVICE void run(const Q& q, Rows& rows) {
    QueryTile queries = {shared_memory() + Q_START};
    QueryTile own_queries = queries.from_row(rows.group() * Config::GROUP_M);
    Loader<QueryTile> query_loader;
    query_loader.fetch(q, work_.batch, work_.first_query, sizes_.queries, queries);
    copy_commit();
    if constexpr (Rows::NEEDS_SURVEY) fetch_for_survey(0);
    else fetch(0);
    rows.find_key_ranges();
    query_loader.store(queries);
    if constexpr (Config::Q_IN_REGISTERS) {
      await_copies<1>();
      rows.mma.load_queries(own_queries);
      if (!IS_ASYNCHRONOUS) shared_barrier();
    }
    if constexpr (IS_ASYNCHRONOUS) {
      if constexpr (Rows::NEEDS_SURVEY) survey_with_copies(own_queries, rows);
      loop_with_copies(own_queries, rows);
    } else {
      if constexpr (Rows::NEEDS_SURVEY) survey_through_registers(own_queries, rows);
      loop_through_registers<false>(own_queries, rows);
    }
  }

private:
  const AttentionSettings& sizes_;
  const Work& work_;
  K k_;
  V v_;
  Loader<KeyTile> key_loader_;
  Loader<ValueTile> value_loader_;

  // A first pass over the keys alone, for `quantised_softmax.h`. Its last tile is in the second
  // stage, so that the main loop's first tile can load meanwhile.
  template <class Rows> DEVICE void survey_with_copies(QueryTile own_queries, Rows& rows) {
    ROLLED for (int i = 0; i < work_.tiles; i++) {
      await_copies<0>();
      if (!Mma::IS_ASYNCHRONOUS) fetch_for_survey(i + 1);
      rows.mma.multiply_keys(own_queries, key_tile(i + work_.tiles));
      if (Mma::IS_ASYNCHRONOUS) fetch_for_survey(i + 1);
      rows.mma.wait();
      rows.survey(i);
    }
    rows.end_survey();
  }

  DEVICE void fetch_for_survey(int i) {
    if (IS_ASYNCHRONOUS && i == work_.tiles) return fetch(0);
    key_loader_.fetch(k_, work_.batch, first_key(i), sizes_.keys, key_tile(i + work_.tiles));
    copy_commit();
  }

  template <class Rows> DEVICE void loop_with_copies(QueryTile own_queries, Rows& rows) {
    ROLLED for (int i = 0; i < work_.tiles; i++) {
      await_copies<0>();
      // An asynchronous product is started first, so that it hides the work of issuing the copies.
      if (!Mma::IS_ASYNCHRONOUS) fetch(i + 1);
      rows.mma.multiply_keys(own_queries, key_tile(i));
      if (Mma::IS_ASYNCHRONOUS) fetch(i + 1);
      rows.mma.wait();
      rows.compute_weights(i);
      rows.mma.multiply_values(value_tile(i));
      rows.mma.wait();
    }
  }

  // Loads return in order, so a wait for the mask is also a wait for every load before it. A step
  // therefore waits at one point only, between its products, and then issues all its loads: those
  // of the next tile's mask, and of K and V for the tile after that.
  //
  // A survey, which is the first pass of `quantised_softmax.h`, is the same loop without V.
  template <bool IS_SURVEY, class Rows>
  DEVICE void loop_through_registers(QueryTile own_queries, Rows& rows) {
    auto advance_to = [&](int i) DEVICE_LAMBDA {
      key_loader_.store(key_tile(i));
      if (!IS_SURVEY) value_loader_.store(value_tile(i));
      scheduling_barrier();
      rows.fetch_score_operands(smaller(i, work_.tiles - 1));
      IS_SURVEY ? fetch_for_survey(i + 1) : fetch(i + 1);
      scheduling_barrier();
    };
    advance_to(0);
    ROLLED for (int i = 0; i < work_.tiles; i++) {
      shared_barrier();
      rows.mma.multiply_keys(own_queries, key_tile(i));
      scheduling_barrier();
      if constexpr (IS_SURVEY) rows.template survey<true>(i);
      else rows.template compute_weights<true>(i);
      advance_to(i + 1);
      if (!IS_SURVEY) rows.mma.multiply_values(value_tile(i));
    }
  }

  template <class Rows> DEVICE void survey_through_registers(QueryTile own_queries, Rows& rows) {
    loop_through_registers<true>(own_queries, rows);
    fetch(0);
    rows.end_survey();
    shared_barrier();
  }

  static DEVICE KeyTile key_tile(u32 i) { return {shared_memory() + i % 2 * KeyTile::BYTES}; }
  static DEVICE ValueTile value_tile(u32 i) {
    return {shared_memory() + V_START + i % 2 * ValueTile::BYTES};
  }

  // After the block's last tile it is the end of the keys, where a fetch touches no tensor.
  DEVICE int first_key(int i) const {
    return i < work_.tiles ? (work_.first_tile + i) * Config::TILE_N : sizes_.keys;
  }

  // Starts to copy a tile of K and one of V, as one group of copies. Loads into registers have no
  // branch round them, because the compiler may wait for them where two branches meet.
  DEVICE void fetch(int i) {
    if (!IS_ASYNCHRONOUS || i < work_.tiles) {
      key_loader_.fetch(k_, work_.batch, first_key(i), sizes_.keys, key_tile(i));
      value_loader_.fetch(v_, work_.batch, first_key(i), sizes_.keys, value_tile(i));
    }
    copy_commit();
  }

  // Makes all but the last PENDING groups of copies visible to the block.
  template <int PENDING> static DEVICE void await_copies() {
    copy_wait<PENDING>();
    Mma::publish_tiles();
    shared_barrier();
  }
};

// `splits` neighbouring blocks share the keys of one tile of queries. If that is more than one,
// each stores its part in `partials`, and the epilogue is left to `merge_partials`.
template <class Config, template <class, int> class Loader, int SHARED_BYTES, class Problem,
          class Q, class K, class V, class Epilogue>
DEVICE void double_buffered(const Problem& problem, Q q, K k, V v, u32 splits, float* partials,
                            Epilogue epilogue) {
  typedef DoubleBufferedLoop<Config, Loader, K, V> MainLoop;
  static_assert(SHARED_BYTES >= MainLoop::SHARED_BYTES, "the launch has too little shared memory");
  grid_dependency_sync();
  Work work = work_numbered<Config>(problem, (u32)block_index() / splits);
  work = work.part((u32)block_index() % splits, splits);
  QueryRows<Config, Problem> rows(problem, work);
  if (work.tiles > 0) MainLoop(problem, work, k, v).run(q, rows);
  if (splits == 1) rows.store_result(epilogue);
  else if constexpr (!Problem::QUANTISES_WEIGHTS) rows.store_partial_result(partials, splits);
}

} // namespace attention

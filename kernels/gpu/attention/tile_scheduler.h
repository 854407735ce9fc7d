// Which queries a block takes, and which tiles of keys it visits.
#pragma once

#include "gpu/attention/problem.h"

namespace attention {

// A tile of queries, and its tiles of keys. `tiles` may be zero or negative.
struct Work {
  int batch, first_query;
  int first_tile, tiles;
  int split = 0;

  // One of `count` nearly equal shares of the keys.
  DEVICE Work part(int number, u32 count) const {
    int share = (larger(tiles, 0) + count - 1) / count, skipped = number * share;
    return {batch, first_query, first_tile + skipped, smaller(share, tiles - skipped), number};
  }
};

template <class Config> DEVICE u32 query_tiles_of(const AttentionSettings& problem) {
  return (u32)(problem.queries + Config::TILE_M - 1) / Config::TILE_M;
}

// The work with the given number. The whole warp takes part.
//
// The order runs over a section of `heads_together` heads at a time, whose keys and values fit in
// the L2 cache. The first section is the one that may be incomplete. Under a causal mask the last
// queries have the most keys, so the last section starts with them and ends with short work. The
// sections before it go up and down in turn, so that neighbouring numbers have similar lengths.
template <class Config, class Problem>
DEVICE Work work_numbered(const Problem& problem, u32 number) {
  u32 query_tiles = query_tiles_of<Config>(problem), together = problem.heads_together;
  u32 later_sections = (problem.batches - 1 - number / query_tiles) / together;
  u32 end_head = problem.batches - later_sections * together;
  u32 heads = smaller(together, end_head), first_head = end_head - heads;
  number -= first_head * query_tiles;
  u32 query_tile = later_sections % 2 ? number / heads : query_tiles - 1 - number / heads;
  int batch = first_head + number % heads, first_query = query_tile * Config::TILE_M;

  KeyRange keys = {0, problem.keys};
  if constexpr (Problem::HAS_KEY_RANGES) {
    // Each warp finds the union of the block's ranges for itself, which needs no barrier.
    keys = {problem.keys, 0};
    UNROLL for (int row = 0; row < Config::TILE_M; row += WARP_SIZE) {
      int query = first_query + smaller(row + lane_index(), Config::TILE_M - 1);
      KeyRange own = problem.keys_of(batch, query);
      keys = {smaller(keys.first, own.first), larger(keys.end, own.end)};
    }
    keys.first = warp_uniform(all_reduce<WARP_SIZE>(keys.first, smaller));
    keys.end = warp_uniform(all_reduce<WARP_SIZE>(keys.end, larger));
  }
  int first = (u32)keys.first / Config::TILE_N;
  int end = (u32)(keys.end + Config::TILE_N - 1) / Config::TILE_N;
  return {batch, first_query, first, end - first};
}

// For a persistent block: calls `visit(work)` for each of its shares. The rounds are dealt to the
// blocks forwards and backwards in turn, which evens out work whose length rises or falls.
template <class Config, class Problem, class Visit>
DEVICE void for_each_work(const Problem& problem, Visit visit) {
  u32 count = problem.batches * query_tiles_of<Config>(problem), blocks = block_count();
  ROLLED for (u32 start = 0, place = block_index(); start + place < count;
                  start += blocks, place = blocks - 1 - place)
    visit(work_numbered<Config>(problem, start + place));
}

} // namespace attention

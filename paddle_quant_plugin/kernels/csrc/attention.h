// Grouped-query attention over the cache: cuts the work into tiles, and shares them among the team of threads.
//
// Every query takes the keys in splits at the same positions, and merges those in order. So it gets the same bits
// however its pass is cut, and generation may read a token alone, in a draft or in a later prompt.
#pragma once
#include <algorithm>
#include <cstdint>

#include "api.h"
#include "attention_tile.h"
#include "heads.h"
#include "parallel.h"
#include "softmax.h"
#include "support.h"
#include "target.h"
#include "team.h"

PQ_BEGIN_TARGET
namespace {

// Cuts the queries of every key head of every sequence into tiles, and numbers them.
class QueryTiles {
 public:
  QueryTiles(const Pass& pass, const Heads& heads)
      : kv_heads_(heads.kv_heads),
        head_queries_(pass.tokens * heads.group_size),
        head_tiles_(divide_up(head_queries_, kTileQueries)),
        count_(pass.batch * kv_heads_ * head_tiles_) {}

  int64_t count() const { return count_; }
  int64_t most_queries() const { return std::min(head_queries_, kTileQueries); }

  // A head's last queries come first: under a causal mask they take the longest.
  QueryTile operator[](int64_t index) const {
    const int64_t head = index / head_tiles_;
    const int64_t first = (head_tiles_ - 1 - index % head_tiles_) * kTileQueries;
    return {head / kv_heads_, head % kv_heads_, first, std::min(kTileQueries, head_queries_ - first)};
  }

 private:
  int64_t kv_heads_;
  int64_t head_queries_;
  int64_t head_tiles_;
  int64_t count_;
};

// Serves every block of one pass.
class Attention {
 public:
  explicit Attention(const Pass& pass) : pass_(pass), keys_(pass.past + pass.tokens) {}

  // The cache holds the pass's own keys and values already. Fills `context`, [batch * tokens][heads * head_dim].
  void run(const Block& block, const Cache& cache, ConstRows qkv, Rows context) {
    if (!key_mask_.data) key_mask_ = widen_mask();
    const AttentionInput input{pass_, cache, Heads(block), block.causal != 0, block.window, qkv, key_mask_};
    // A few new tokens give too few tiles to share, so the splits are shared as well.
    if (pass_.tokens * input.heads.group_size <= kTileQueries && keys_ > kSplitKeys) {
      attend_split_keys(input, context);
    } else {
      attend_all_keys(input, context);
    }
  }

 private:
  static constexpr int64_t kSplitKeys = 2 * kChunkKeys;

  // The pass's mask, with a whole lane for each key.
  Strided<const int32_t> widen_mask() {
    const int64_t stride = round_up(keys_, kKeyTile);
    const Strided<int32_t> lanes{mask_memory_.reserve(pass_.batch * stride), stride};
    for (int64_t sequence = 0; sequence < pass_.batch; ++sequence) {
      for (int64_t key = 0; key < stride; ++key) {
        const bool visible = key < keys_ && (!pass_.mask || pass_.mask[sequence * keys_ + key]);
        lanes[sequence][key] = visible ? -1 : 0;
      }
    }
    return lanes.read_only();
  }

  // A task is a tile.
  void attend_all_keys(const AttentionInput& input, Rows context) {
    const QueryTiles tiles(pass_, input.heads);
    const Rows scratch = scratch_by_thread(input.heads);
    const Rows states = reserve_states(input.heads, 2 * team::size() * tiles.most_queries());
    parallel(tiles.count(), [&](int64_t task, int64_t thread) {
      const QueryTile tile = tiles[task];
      const Rows merged = states.from(2 * thread * tiles.most_queries(), 0);
      const Rows further = merged.from(tiles.most_queries(), 0);
      const int64_t reach = input.causal ? pass_.past + tile.token(input.heads, tile.count - 1) + 1 : keys_;
      attend_tile(input, tile, split_at(0), merged, scratch[thread]);
      for (int64_t first_key = kSplitKeys; first_key < reach; first_key += kSplitKeys) {
        attend_tile(input, tile, split_at(first_key), further, scratch[thread]);
        merge_states(input.heads, tile, further, merged);
      }
      write_context(input.heads, tile, merged, context);
    });
  }

  // A task is a tile and one split of the keys. The splits of a tile are then merged into its first.
  void attend_split_keys(const AttentionInput& input, Rows context) {
    const QueryTiles tiles(pass_, input.heads);
    const int64_t splits = divide_up(keys_, kSplitKeys);
    const Rows scratch = scratch_by_thread(input.heads);
    const Rows states = reserve_states(input.heads, tiles.count() * splits * tiles.most_queries());
    const auto states_of = [&](int64_t task) { return states.from(task * tiles.most_queries(), 0); };
    parallel(tiles.count() * splits, [&](int64_t task, int64_t thread) {
      attend_tile(input, tiles[task / splits], split_at(task % splits * kSplitKeys), states_of(task), scratch[thread]);
    });
    for (int64_t index = 0; index < tiles.count(); ++index) {
      const QueryTile tile = tiles[index];
      const Rows merged = states_of(index * splits);
      for (int64_t split = 1; split < splits; ++split) {
        merge_states(input.heads, tile, states_of(index * splits + split), merged);
      }
      write_context(input.heads, tile, merged, context);
    }
  }

  Span split_at(int64_t first_key) const { return {first_key, std::min(keys_, first_key + kSplitKeys)}; }

  // One copy of this code, since the compiler could fuse the multiplications of two in different ways.
  PQ_NOINLINE static void merge_states(const Heads& heads, QueryTile tile, Rows from, Rows into) {
    for (int64_t q = 0; q < tile.count; ++q) {
      RunningSoftmax(into[q], heads.padded_dim).merge(RunningSoftmax(from[q], heads.padded_dim));
    }
  }

  void write_context(const Heads& heads, QueryTile tile, Rows states, Rows context) const {
    for (int64_t q = 0; q < tile.count; ++q) {
      const int64_t row = tile.sequence * pass_.tokens + tile.token(heads, q);
      const int64_t column = heads.context_column(tile.kv_head, tile.member(heads, q));
      RunningSoftmax(states[q], heads.padded_dim).write_mean(context[row] + column, heads.dim);
    }
  }

  Rows scratch_by_thread(const Heads& heads) {
    const int64_t size = tile_scratch_size(heads);
    return {scratch_memory_.reserve(team::size() * size), size};
  }

  Rows reserve_states(const Heads& heads, int64_t count) {
    const int64_t size = RunningSoftmax::size(heads.padded_dim);
    return {state_memory_.reserve(count * size), size};
  }

  Buffer<int32_t> mask_memory_;
  Buffer<float> state_memory_;
  Buffer<float> scratch_memory_;
  const Pass& pass_;
  const int64_t keys_;  // in each sequence, past and new
  Strided<const int32_t> key_mask_{};
};

}  // namespace
PQ_END_TARGET

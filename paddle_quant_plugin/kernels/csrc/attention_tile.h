// Attention of some queries that share a key head, over a span of its cached keys, on one thread.
#pragma once
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "api.h"
#include "cache.h"
#include "heads.h"
#include "multiply.h"
#include "softmax.h"
#include "support.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

constexpr int64_t kTileQueries = 48;
constexpr int64_t kChunkKeys = 2 * kKeyTile;  // scored at a time

// What every tile of one block reads.
struct AttentionInput {
  const Pass& pass;
  const Cache& cache;
  Heads heads;
  bool causal;
  int64_t window;
  ConstRows qkv;                    // [batch * tokens]
  Strided<const int32_t> key_mask;  // [batch][keys, padded to whole vectors]: all ones, or zero for padding
};

// Up to kTileQueries queries. Those of a key head are numbered token by token, and within a token by their member.
struct QueryTile {
  int64_t sequence;
  int64_t kv_head;
  int64_t first;
  int64_t count;

  // Of the tile's query number q.
  int64_t token(const Heads& heads, int64_t q) const { return (first + q) / heads.group_size; }
  int64_t member(const Heads& heads, int64_t q) const { return (first + q) % heads.group_size; }
};

// The floats that a thread needs for a tile's queries and scores.
inline int64_t tile_scratch_size(const Heads& heads) { return kTileQueries * (heads.padded_dim + kChunkKeys); }

// T is the cache's type, float or int8_t. Integers are multiplied as they are; their scales go on scores and weights.
template <class T>
class TileAttention {
 public:
  // Leaves the RunningSoftmax of each query in a row of `states`.
  static void run(const AttentionInput& input, QueryTile tile, Span keys, Rows states, float* scratch) {
    const TileAttention attention(input, tile, states, scratch);
    attention.start_queries();
    const int64_t end = std::min(keys.end, attention.keys_in_reach(tile.count - 1));
    const int64_t begin = std::max(keys.begin, round_down(attention.keys_out_of_window(0), kChunkKeys));
    for (int64_t first = begin; first < end; first += kChunkKeys) {
      const int64_t slot = cache_slot(input.cache, input.heads, tile.sequence, tile.kv_head, first);
      const Chunk chunk{first, std::min(kChunkKeys, end - first), slot};
      attention.score_keys(chunk);
      for (int64_t q = 0; q < tile.count; ++q) {
        const float max_score = attention.mask_scores(chunk, q);
        const float chunk_weight = attention.weigh_scores(chunk, q, max_score);
        attention.softmax(q).add_chunk(max_score, chunk_weight);
      }
      attention.add_values(chunk);
    }
  }

 private:
  static constexpr bool kHasScales = std::is_same_v<T, int8_t>;

  struct Chunk {
    int64_t first;  // the position of its first key
    int64_t count;
    int64_t slot;  // of that key in the cache
  };

  PQ_INLINE TileAttention(const AttentionInput& input, QueryTile tile, Rows states, float* scratch)
      : input_(input),
        heads_(input.heads),
        tile_(tile),
        states_(states),
        queries_{scratch, heads_.padded_dim},
        scores_{queries_[kTileQueries], kChunkKeys} {}

  PQ_INLINE RunningSoftmax softmax(int64_t q) const { return {states_[q], heads_.padded_dim}; }

  // How many keys a query may see, from the start of its sequence.
  PQ_INLINE int64_t keys_in_reach(int64_t q) const {
    return input_.pass.past + (input_.causal ? tile_.token(heads_, q) + 1 : input_.pass.tokens);
  }

  // How many keys lie too far back for a query.
  PQ_INLINE int64_t keys_out_of_window(int64_t q) const {
    return input_.window ? std::max<int64_t>(keys_in_reach(q) - input_.window, 0) : 0;
  }

  // Gathers the queries, divided by the root of their size, and gives each an empty softmax.
  PQ_INLINE void start_queries() const {
    const float scale = 1.f / __builtin_sqrtf(static_cast<float>(heads_.dim));
    for (int64_t q = 0; q < tile_.count; ++q) {
      const int64_t row = tile_.sequence * input_.pass.tokens + tile_.token(heads_, q);
      const float* query = input_.qkv[row] + heads_.query_column(tile_.kv_head, tile_.member(heads_, q));
      for (int64_t i = 0; i < heads_.dim; ++i) {
        queries_[q][i] = query[i] * scale;
      }
      softmax(q).reset();
    }
  }

  // scores = queries * keys
  PQ_INLINE void score_keys(Chunk chunk) const {
    for (int64_t k = 0; k < chunk.count; k += kKeyTile) {
      const Strided<const T> keys = key_tile<const T>(input_.cache, heads_, chunk.slot + k);
      const int64_t columns = round_up(std::min(kKeyTile, chunk.count - k), kLanes);
      multiply(queries_.read_only(), keys, tile_.count, heads_.dim, columns, scores_.from(0, k), /*accumulate=*/false);
    }
  }

  // Gives padding and the keys out of reach a score of minus infinity. Returns the query's highest score so far.
  PQ_INLINE float mask_scores(Chunk chunk, int64_t q) const {
    float* scores = scores_[q];
    const int32_t* key_mask = input_.key_mask[tile_.sequence] + chunk.first;
    const float* key_scales = input_.cache.key_scales;
    const int64_t in_reach = std::min(chunk.count, keys_in_reach(q) - chunk.first);
    const int64_t too_old = keys_out_of_window(q) - chunk.first;
    Floats highest = splat(softmax(q).max_score());
    for (int64_t k = 0; k < chunk.count; k += kLanes) {
      Floats score = load<Floats>(scores + k);
      if constexpr (kHasScales) score *= load<Floats>(key_scales + chunk.slot + k);
      const Ints visible = load<Ints>(key_mask + k) & first_lanes(in_reach - k) & ~first_lanes(too_old - k);
      score = visible != 0 ? score : splat(-__builtin_inff());
      store(scores + k, score);
      highest = larger(score, highest);
    }
    return lane_max(highest);
  }

  // Turns the scores into weights for the values, in place. Returns the sum of the weights.
  PQ_INLINE float weigh_scores(Chunk chunk, int64_t q, float max_score) const {
    float* scores = scores_[q];
    const float* value_scales = input_.cache.value_scales;
    Floats total = {};
    for (int64_t k = 0; k < chunk.count; k += kLanes) {
      Floats weight = exponential(load<Floats>(scores + k) - max_score);
      total += weight;
      if constexpr (kHasScales) weight *= load<Floats>(value_scales + chunk.slot + k);
      store(scores + k, weight);
    }
    return lane_sum(total);
  }

  // weighted sums += weights * values
  PQ_INLINE void add_values(Chunk chunk) const {
    const Strided<const T> values = values_from<const T>(input_.cache, heads_, chunk.slot);
    multiply(scores_.read_only(), values, tile_.count, chunk.count, heads_.padded_dim, states_, /*accumulate=*/true);
  }

  const AttentionInput& input_;
  const Heads heads_;
  const QueryTile tile_;
  const Rows states_;
  const Rows queries_;
  const Rows scores_;
};

PQ_NOINLINE void attend_tile(const AttentionInput& input, QueryTile tile, Span keys, Rows states, float* scratch) {
  if (is_int8(input.cache)) {
    TileAttention<int8_t>::run(input, tile, keys, states, scratch);
  } else {
    TileAttention<float>::run(input, tile, keys, states, scratch);
  }
}

}  // namespace
PQ_END_TARGET

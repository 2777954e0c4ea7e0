// Finds tokens in the cache, and appends new ones. The layout is that of `Cache`, in api.h.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "api.h"
#include "heads.h"
#include "int8.h"
#include "parallel.h"
#include "primitives.h"
#include "rowwise.h"
#include "support.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

inline bool is_int8(const Cache& cache) { return cache.key_scales != nullptr; }

// A slot is one token of one key head of one sequence. The slots of a head's tokens are consecutive.
inline int64_t cache_slot(const Cache& cache, const Heads& heads, int64_t sequence, int64_t kv_head, int64_t position) {
  return (sequence * heads.kv_heads + kv_head) * cache.capacity + position;
}

// The keys of the tile that starts at `slot`, as [head_dim][kKeyTile].
template <class T>
PQ_INLINE Strided<T> key_tile(const Cache& cache, const Heads& heads, int64_t slot) {
  return {static_cast<T*>(cache.keys) + slot * heads.dim, kKeyTile};
}

// The values from `slot` on, as [tokens][padded head_dim].
template <class T>
PQ_INLINE Strided<T> values_from(const Cache& cache, const Heads& heads, int64_t slot) {
  return {static_cast<T*>(cache.values) + slot * heads.padded_dim, heads.padded_dim};
}

PQ_INLINE float dynamic_scale(const float* head, int64_t dim) {
  Ints peaks = {};
  for (int64_t i = 0; i < dim; i += kLanes) {
    peaks = larger(peaks, magnitude_bits(load_some(head + i, dim - i)));
  }
  return scale_covering(peaks);
}

// Writes the integers `stride` apart.
inline void store_rounded(const float* head, int64_t dim, float scale, int8_t* to, int64_t stride) {
  for (int64_t i = 0; i < dim; i += kLanes) {
    const Bytes integers = narrow(round_clamped(load_some(head + i, dim - i), scale));
    for (int64_t lane = 0; lane < kLanes && i + lane < dim; ++lane) {
      to[(i + lane) * stride] = integers[lane];
    }
  }
}

inline void append_as_int8(const Cache& cache, const Heads& heads, int64_t slot, int64_t kv_head, const float* key,
                           const float* value) {
  const float* fixed = cache.static_scales;
  const float key_scale = fixed ? fixed[kv_head] : dynamic_scale(key, heads.dim);
  const float value_scale = fixed ? fixed[heads.kv_heads + kv_head] : dynamic_scale(value, heads.dim);
  cache.key_scales[slot] = key_scale;
  cache.value_scales[slot] = value_scale;

  const int64_t column = slot % kKeyTile;
  const Strided<int8_t> keys = key_tile<int8_t>(cache, heads, slot - column);
  store_rounded(key, heads.dim, key_scale, keys.data + column, keys.stride);
  store_rounded(value, heads.dim, value_scale, values_from<int8_t>(cache, heads, slot).data, 1);
}

inline void append_as_floats(const Cache& cache, const Heads& heads, int64_t slot, const float* key,
                             const float* value) {
  const int64_t column = slot % kKeyTile;
  const Rows keys = key_tile<float>(cache, heads, slot - column);
  for (int64_t i = 0; i < heads.dim; ++i) {
    keys[i][column] = key[i];
  }
  std::memcpy(values_from<float>(cache, heads, slot).data, value, heads.dim * sizeof(float));
}

// Applies any norm and any rotary embedding to one query or key, in place.
inline void prepare_head(const Block& block, const Norm& norm, const float* rotary, float* head) {
  if (norm.weight) normalize(norm, head, block.head_dim, head);
  if (!rotary) return;
  if (block.interleaved_rope) {
    rotate_neighbours(head, rotary, block.head_dim);
  } else {
    rotate(head, rotary, block.head_dim);
  }
}

// The same for one key head and its queries, in one token's row.
PQ_NOINLINE void prepare_group(const Block& block, int64_t kv_head, const float* rotary, float* qkv) {
  const Heads heads(block);
  for (int64_t member = 0; member < heads.group_size; ++member) {
    prepare_head(block, block.query_norm, rotary, qkv + heads.query_column(kv_head, member));
  }
  prepare_head(block, block.key_norm, rotary, qkv + heads.key_column(kv_head));
}

// Rotates the pass's queries and keys in place, and appends its keys and values to the cache.
inline void rotate_and_cache(const Block& block, const Cache& cache, const Pass& pass, Rows qkv) {
  const Heads heads(block);
  const int64_t rows = pass.batch * pass.tokens;
  // Neighbouring tokens share the key cache's lines, so a task takes a run of tokens of one head.
  const int64_t runs = divide_up(rows, kKeyTile);
  parallel(runs * heads.kv_heads, [&](int64_t task, int64_t) {
    const int64_t kv_head = task / runs;
    const int64_t first_row = task % runs * kKeyTile;
    const int64_t end_row = std::min(rows, first_row + kKeyTile);
    for (int64_t row = first_row; row < end_row; ++row) {
      prepare_group(block, kv_head, pass.rotary ? pass.rotary + row * heads.dim : nullptr, qkv[row]);

      const int64_t sequence = row / pass.tokens;
      const int64_t position = pass.past + row % pass.tokens;
      const int64_t slot = cache_slot(cache, heads, sequence, kv_head, position);
      const float* key = qkv[row] + heads.key_column(kv_head);
      const float* value = qkv[row] + heads.value_column(kv_head);
      if (is_int8(cache)) {
        append_as_int8(cache, heads, slot, kv_head, key, value);
      } else {
        append_as_floats(cache, heads, slot, key, value);
      }
    }
  });
}

}  // namespace
PQ_END_TARGET

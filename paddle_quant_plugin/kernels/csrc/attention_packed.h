// An encoder's attention, over sequences that lie one after the other without padding. It needs no cache.
#pragma once
#include <algorithm>
#include <cstdint>
#include <cstring>

#include "api.h"
#include "heads.h"
#include "multiply.h"
#include "parallel.h"
#include "rowwise.h"
#include "support.h"
#include "target.h"
#include "team.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

// One head of one sequence, on one thread.
class HeadAttention {
 public:
  static constexpr int64_t kQueries = 4 * kFloatRows;  // scored at a time

  static int64_t scratch_size(const Heads& heads, int64_t longest) {
    return (1 + heads.dim + kQueries) * key_stride(longest) + (longest + kQueries) * heads.padded_dim;
  }

  HeadAttention(const Pass& pass, const Heads& heads, ConstRows qkv, int64_t sequence, int64_t head, float* scratch)
      : pass_(pass),
        heads_(heads),
        sequence_(sequence),
        rows_{pass.offsets[sequence], pass.offsets[sequence + 1]},
        qkv_(qkv.from(rows_.begin, 0)),
        head_(head),
        kv_head_(head / heads.group_size),
        columns_(round_up(rows_.size(), kLanes)),
        penalties_(scratch),
        keys_{scratch + key_stride(rows_.size()), key_stride(rows_.size())},
        scores_{keys_[heads.dim], keys_.stride},
        values_{scores_[kQueries], heads.padded_dim},
        sums_{values_[rows_.size()], heads.padded_dim} {}

  // Fills this head's columns of `context` for some tokens, which are counted within the sequence.
  void run(Span tokens, Rows context) const {
    gather_keys_and_values();
    const int64_t member = head_ % heads_.group_size;
    for (int64_t first = tokens.begin; first < tokens.end; first += kQueries) {
      const int64_t count = std::min(kQueries, tokens.end - first);
      const ConstRows queries = qkv_.from(first, heads_.query_column(kv_head_, member));
      multiply(queries, keys_.read_only(), count, heads_.dim, columns_, scores_, /*accumulate=*/false);

      float totals[kQueries];
      for (int64_t q = 0; q < count; ++q) {
        totals[q] = weigh_scores(scores_[q], adjust_scores(scores_[q], first + q));
      }
      multiply(scores_.read_only(), values_.read_only(), count, rows_.size(), heads_.padded_dim, sums_,
               /*accumulate=*/false);
      for (int64_t q = 0; q < count; ++q) {
        write_mean(sums_[q], totals[q], context[rows_.begin + first + q] + heads_.context_column(kv_head_, member));
      }
    }
  }

 private:
  // The extra line keeps rows whose length is a power of two out of each other's cache sets.
  static int64_t key_stride(int64_t tokens) { return round_up(tokens, kCacheLineFloats) + kCacheLineFloats; }

  // The keys become columns, divided by the root of their size. A key that no query may see gets a penalty.
  PQ_INLINE void gather_keys_and_values() const {
    const float scale = 1.f / __builtin_sqrtf(static_cast<float>(heads_.dim));
    for (int64_t i = 0; i < heads_.dim; ++i) {
      store(keys_[i] + columns_ - kLanes, Floats{});
    }
    store(penalties_ + columns_ - kLanes, splat(-__builtin_inff()));
    for (int64_t token = 0; token < rows_.size(); ++token) {
      const float* key = qkv_[token] + heads_.key_column(kv_head_);
      for (int64_t i = 0; i < heads_.dim; ++i) {
        keys_[i][token] = key[i] * scale;
      }
      const float* value = qkv_[token] + heads_.value_column(kv_head_);
      for (int64_t i = 0; i < heads_.padded_dim; i += kLanes) {
        const int64_t first = std::min(i, heads_.dim);
        store(values_[token] + i, load_some(value + first, heads_.dim - first));
      }
      const bool visible = !pass_.mask || pass_.mask[rows_.begin + token];
      penalties_[token] = visible ? 0.f : -__builtin_inff();
    }
  }

  // Adds the penalties and any bias. Returns the highest score.
  PQ_INLINE float adjust_scores(float* scores, int64_t token) const {
    constexpr float kLowestScore = -3e38f;  // finite, so that a masked score less this is no NaN
    const ScoreBias& bias = pass_.bias;
    const int64_t first_bias = sequence_ * bias.sequence_stride + head_ * bias.head_stride + token * bias.query_stride;
    Floats highest = splat(kLowestScore);
    for (int64_t k = 0; k < columns_; k += kLanes) {
      Floats score = load<Floats>(scores + k) + load<Floats>(penalties_ + k);
      if (bias.data) score += load_some(bias.data + first_bias + k, rows_.size() - k);
      store(scores + k, score);
      highest = larger(score, highest);
    }
    return lane_max(highest);
  }

  // Turns the scores into weights for the values, in place. Returns the sum of the weights.
  PQ_INLINE float weigh_scores(float* scores, float max_score) const {
    Floats total = {};
    for (int64_t k = 0; k < columns_; k += kLanes) {
      const Floats weight = exponential(load<Floats>(scores + k) - max_score);
      total += weight;
      store(scores + k, weight);
    }
    return lane_sum(total);
  }

  // A query that sees no key gets zeros.
  PQ_INLINE void write_mean(const float* weighted_sum, float total_weight, float* to) const {
    const float factor = total_weight == 0 ? 0 : 1 / total_weight;
    for (int64_t i = 0; i < heads_.dim; i += kLanes) {
      store_some(to + i, load<Floats>(weighted_sum + i) * factor, heads_.dim - i);
    }
  }

  const Pass& pass_;
  const Heads heads_;
  const int64_t sequence_;
  const Span rows_;  // the sequence's, in the pass
  const ConstRows qkv_;
  const int64_t head_;
  const int64_t kv_head_;
  const int64_t columns_;  // the keys, padded to whole vectors
  float* const penalties_;
  const Rows keys_;
  const Rows scores_;
  const Rows values_;
  const Rows sums_;
};

// Serves every block of one pass that has `offsets`.
class PackedAttention {
 public:
  explicit PackedAttention(const Pass& pass) : pass_(pass) {}

  // Fills `context`, [rows][heads * head_dim]. Unless `only_token` is kEveryToken, it fills that token's rows alone.
  void run(const Block& block, Rows qkv, int64_t only_token, Rows context) {
    const Heads heads(block);
    if (pass_.rotary) rotate_queries_and_keys(heads, qkv);
    const int64_t scratch_size = HeadAttention::scratch_size(heads, pass_.tokens);
    const Rows scratch{scratch_memory_.reserve(team::size() * scratch_size), scratch_size};
    // A head is cut into parts only if the threads would lack work, since each part gathers the keys again.
    const int64_t all_heads = pass_.batch * block.heads;
    const int64_t parts = only_token == kEveryToken ? divide_up(2 * team::size(), all_heads) : 1;

    parallel(all_heads * parts, [&](int64_t task, int64_t thread) {
      const int64_t sequence = task / parts / block.heads;
      const int64_t head = task / parts % block.heads;
      const int64_t part = task % parts;
      const int64_t length = pass_.offsets[sequence + 1] - pass_.offsets[sequence];
      Span tokens{length * part / parts, length * (part + 1) / parts};
      if (only_token != kEveryToken) tokens = {only_token, only_token + 1};
      HeadAttention(pass_, heads, qkv.read_only(), sequence, head, scratch[thread]).run(tokens, context);
    });
  }

 private:
  void rotate_queries_and_keys(const Heads& heads, Rows qkv) const {
    parallel(pass_.batch * heads.kv_heads, [&](int64_t task, int64_t) {
      const int64_t* offsets = pass_.offsets + task / heads.kv_heads;
      const int64_t kv_head = task % heads.kv_heads;
      for (int64_t row = offsets[0]; row < offsets[1]; ++row) {
        const float* rotary = pass_.rotary + (row - offsets[0]) * heads.dim;
        for (int64_t member = 0; member < heads.group_size; ++member) {
          rotate_neighbours(qkv[row] + heads.query_column(kv_head, member), rotary, heads.dim);
        }
        rotate_neighbours(qkv[row] + heads.key_column(kv_head), rotary, heads.dim);
      }
    });
  }

  const Pass& pass_;
  Buffer<float> scratch_memory_;
};

}  // namespace
PQ_END_TARGET

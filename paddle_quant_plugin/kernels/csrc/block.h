// A transformer block, encoder or decoder.
#pragma once
#include <cstdint>
#include <cstring>

#include "api.h"
#include "attention.h"
#include "attention_packed.h"
#include "cache.h"
#include "output.h"
#include "parallel.h"
#include "project.h"
#include "rowwise.h"
#include "support.h"
#include "target.h"

PQ_BEGIN_TARGET
namespace {

// Takes one pass through blocks, one at a time. The pass's hidden states are the residual stream.
class BlockRunner {
 public:
  explicit BlockRunner(const Pass& pass)
      : pass_(pass), rows_(first_row(pass.batch)), attention_(pass), packed_attention_(pass) {}

  // `caches` is the block's cache, or with the pass's `pasts` that of each sequence. The last block has no `next`.
  void run(const Block& block, const Cache* caches, const Block* next) {
    if (!pass_.starts_at_mlp) run_attention(block, caches, next);
    if (pass_.last_tap >= kUpTap) run_mlp(block, next);
  }

 private:
  void run_attention(const Block& block, const Cache* caches, const Block* next) {
    const Rows qkv = project_qkv(block);
    if (ends_at(kQkvTap)) return;
    const Rows context = reserve_rows(input_memory_, block.output.inputs);
    const int64_t only_token = next ? kEveryToken : pass_.only_token;
    if (pass_.offsets) {
      packed_attention_.run(block, qkv, only_token, context);
    } else if (pass_.pasts) {
      attend_apart(block, caches, qkv, context);
    } else {
      attend_together(block, *caches, qkv, context);
    }
    if (only_token != kEveryToken) keep_only_token(block, context);
    add_attention_output(block, context);
    tap_hidden(block, kAttentionSumTap);
    if (ends_at(kOutputTap) || ends_at(kAttentionSumTap)) return;
    if (!block.pre_norm) normalize_hidden(block, block.attention_norm);
  }

  void run_mlp(const Block& block, const Block* next) {
    const Rows inner = project_up(block);
    if (ends_at(kUpTap)) return;
    activate_and_add_down(block, inner, next ? qkv_of(*next) : Matrices{});
    tap_hidden(block, kMlpSumTap);
    if (!block.pre_norm) normalize_hidden(block, block.mlp_norm);
  }

  static Matrices qkv_of(const Block& block) { return {block.qkv, block.qkv_count}; }
  static Matrices output_of(const Block& block) { return {&block.output, 1}; }
  static Matrices up_of(const Block& block) { return {block.up, block.up_count}; }
  static Matrices down_of(const Block& block) { return {&block.down, 1}; }

  bool ends_at(Tap tap) const { return pass_.last_tap == tap; }

  void tap_hidden(const Block& block, Tap tap) const {
    if (pass_.taps[tap]) std::memcpy(pass_.taps[tap], pass_.hidden, rows_ * width(block) * sizeof(float));
  }

  Rows project_qkv(const Block& block) {
    return project_hidden(block, block.attention_norm, qkv_of(block), kQkvTap, output_of(block));
  }

  void attend_together(const Block& block, const Cache& cache, Rows qkv, Rows context) {
    rotate_and_cache(block, cache, pass_, qkv);
    attention_.run(block, cache, qkv.read_only(), context);
  }

  // Each sequence is a pass of its own, so it gets to the last bit what it would get alone.
  void attend_apart(const Block& block, const Cache* caches, Rows qkv, Rows context) const {
    for (int64_t sequence = 0; sequence < pass_.batch; ++sequence) {
      Pass alone{};
      alone.rotary = pass_.rotary ? pass_.rotary + sequence * block.head_dim : nullptr;
      alone.batch = 1;
      alone.tokens = 1;
      alone.past = pass_.pasts[sequence];
      const Rows own_qkv = qkv.from(sequence, 0);
      rotate_and_cache(block, caches[sequence], alone, own_qkv);
      Attention(alone).run(block, caches[sequence], own_qkv.read_only(), context.from(sequence, 0));
    }
  }

  // Moves each sequence's chosen token to the front. The steps that follow see those rows alone.
  void keep_only_token(const Block& block, Rows context) {
    const Rows hidden = hidden_rows(block);
    rows_ = pass_.batch;
    for (int64_t sequence = 0; sequence < pass_.batch; ++sequence) {
      const int64_t row = first_row(sequence) + pass_.only_token;
      std::memmove(context[sequence], context[row], block.output.inputs * sizeof(float));
      std::memmove(hidden[sequence], hidden[row], width(block) * sizeof(float));
    }
  }

  void add_attention_output(const Block& block, Rows context) {
    project(output_of(block), context, LeaveRow{}, kOutputTap, {hidden_rows(block), /*accumulate=*/true}, up_of(block));
  }

  Rows project_up(const Block& block) {
    return project_hidden(block, block.mlp_norm, up_of(block), kUpTap, down_of(block));
  }

  void activate_and_add_down(const Block& block, Rows inner, Matrices following) {
    const auto activate_row = [&](int64_t row) { activate(block, inner[row]); };
    project(down_of(block), inner, activate_row, kDownTap, {hidden_rows(block), /*accumulate=*/true}, following);
  }

  void normalize_hidden(const Block& block, const Norm& norm) {
    const Rows hidden = hidden_rows(block);
    parallel_rows(rows_, [&](int64_t row) { normalize(norm, hidden[row], width(block), hidden[row]); });
  }

  // From the residual stream into a sublayer, through its norm if that comes first.
  Rows project_hidden(const Block& block, const Norm& norm, Matrices matrices, Tap tap, Matrices following) {
    const Rows hidden = hidden_rows(block);
    const Rows input = block.pre_norm ? reserve_rows(input_memory_, width(block)) : hidden;
    const Rows output = reserve_rows(output_memory_, matrices.outputs());
    const auto normalize_row = [&](int64_t row) {
      if (block.pre_norm) normalize(norm, hidden[row], width(block), input[row]);
    };
    project(matrices, input, normalize_row, tap, {output, /*accumulate=*/false}, following);
    return output;
  }

  // Calls prepare(row) on each row of the input, copies the row to its tap if the pass has one, and multiplies.
  template <class Prepare>
  void project(Matrices matrices, Rows input, const Prepare& prepare, Tap tap, const Output& output,
               Matrices following) {
    const Rows copy{pass_.taps[tap], matrices.inputs()};
    const auto prepare_and_copy = [&](int64_t row) {
      prepare(row);
      if (copy.data) std::memcpy(copy[row], input[row], matrices.inputs() * sizeof(float));
    };
    if (ends_at(tap)) return parallel_rows(rows_, prepare_and_copy);
    projector_.run(matrices, input.read_only(), rows_, prepare_and_copy, output, following);
  }

  int64_t first_row(int64_t sequence) const {
    return pass_.offsets ? pass_.offsets[sequence] : sequence * pass_.tokens;
  }
  static int64_t width(const Block& block) { return block.down.outputs; }
  Rows hidden_rows(const Block& block) const { return {pass_.hidden, width(block)}; }

  // The extra line keeps rows whose width is a power of two out of each other's cache sets.
  Rows reserve_rows(Buffer<float>& memory, int64_t columns) const {
    const int64_t stride = round_up(columns, kCacheLineFloats) + kCacheLineFloats;
    return {memory.reserve(rows_ * stride), stride};
  }

  const Pass& pass_;
  int64_t rows_;
  Attention attention_;
  PackedAttention packed_attention_;
  Projector projector_;
  Buffer<float> input_memory_;   // the normalized hidden states, and in between attention's result
  Buffer<float> output_memory_;  // the queries, keys and values, and then the MLP's inner rows
};

}  // namespace
PQ_END_TARGET

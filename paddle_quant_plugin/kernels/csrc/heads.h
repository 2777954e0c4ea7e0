// The sizes of a block's attention heads, and where each lies in a row.
#pragma once
#include <cstdint>

#include "api.h"
#include "support.h"
#include "target.h"

PQ_BEGIN_TARGET
namespace {

// A group is the query heads that share one key head; `member` counts within it.
class Heads {
 public:
  int64_t kv_heads;
  int64_t group_size;
  int64_t dim;
  int64_t padded_dim;  // of a cached value

  explicit Heads(const Block& block)
      : kv_heads(block.kv_heads),
        group_size(block.heads / block.kv_heads),
        dim(block.head_dim),
        padded_dim(round_up(dim, kValuePad)) {
    if (block.qkv_count == 1 && block.packed_by_head) {  // each group's queries, key and value in turn
      query_stride_ = (group_size + 2) * dim;
      kv_stride_ = query_stride_;
      first_key_ = group_size * dim;
      first_value_ = first_key_ + dim;
    } else {  // all queries, then all keys, then all values
      query_stride_ = group_size * dim;
      kv_stride_ = dim;
      first_key_ = block.heads * dim;
      first_value_ = first_key_ + kv_heads * dim;
    }
  }

  // Columns in a row of queries, keys and values.
  int64_t query_column(int64_t kv_head, int64_t member) const { return kv_head * query_stride_ + member * dim; }
  int64_t key_column(int64_t kv_head) const { return first_key_ + kv_head * kv_stride_; }
  int64_t value_column(int64_t kv_head) const { return first_value_ + kv_head * kv_stride_; }

  // The column in a row of attention's result.
  int64_t context_column(int64_t kv_head, int64_t member) const { return (kv_head * group_size + member) * dim; }

 private:
  int64_t query_stride_;  // from one group to the next
  int64_t kv_stride_;
  int64_t first_key_;
  int64_t first_value_;
};

}  // namespace
PQ_END_TARGET

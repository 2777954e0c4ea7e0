// Rounds a matmul's input to int8, with a scale for each block of values.
//
// Invariant: two neighbouring integers, and their sum, all lie within 128 of zero. A pair of u8 x s8 products is
// then at most 255 * 128, so 16-bit multiply-adds never saturate.
//
// A row of the input becomes a sum of one or two int8 rows, its terms. The matmul adds up their products.
//
//   kDynamic8    one term, with scales that keep the invariant
//   kDynamic16   the same, and a second term that rounds what the first one missed
//   kStatic8     the scale is given, so each integer is split into two halves that keep the invariant
#pragma once
#include <algorithm>
#include <cstdint>

#include "api.h"
#include "hadamard.h"
#include "int8.h"
#include "prefetch.h"
#include "primitives.h"
#include "support.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

constexpr int64_t kMaxBlock = 64;

struct BlockScale {
  float scale;
  float sum;  // of the block's integers, by which the matmul takes out the weight's zero point
};

inline int64_t terms_per_row_of(const Matrix& matrix) { return matrix.precision == Precision::kDynamic8 ? 1 : 2; }

// A rounded input, in the order in which the matmul reads it. A slot is one block of one term.
// Terms are numbered row by row, and a tile is kTileRows of them.
struct Activations {
  Buffer<int8_t> values;      // [tile][block][term in tile][kMaxBlock]
  Buffer<BlockScale> scales;  // [tile][block][term in tile]
  int64_t blocks;             // in a term
  int64_t terms_per_row;
  int64_t block_stride;  // slots from one block of a term to its next

  void reserve(const Matrix& matrix, int64_t rows) {
    blocks = round_up(matrix.inputs, matrix.group) / matrix.block;
    terms_per_row = terms_per_row_of(matrix);
    const int64_t terms = rows * terms_per_row;
    block_stride = std::min<int64_t>(kTileRows, terms);
    const int64_t slots = round_up(terms, block_stride) * blocks;
    values.reserve(slots * kMaxBlock);
    scales.reserve(slots);
  }

  int64_t first_slot(int64_t term) const { return term / kTileRows * blocks * kTileRows + term % kTileRows; }

  // term / terms_per_row, without the cost of a division.
  int64_t row_of(int64_t term) const { return term >> (terms_per_row - 1); }
};

// Whether two matrices can share the rounding of one input.
inline bool round_alike(const Matrix& a, const Matrix& b) {
  return a.precision == b.precision && a.block == b.block && a.static_scale == b.static_scale &&
         a.rotated == b.rotated && round_up(a.inputs, a.group) == round_up(b.inputs, b.group);
}

template <int Vectors>
PQ_INLINE void store_block(const Ints (&integers)[Vectors], float scale, Activations& to, int64_t slot) {
  Words sums = {};  // unsigned, since the integers of a NaN may overflow
  PQ_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    store(to.values.data() + slot * kMaxBlock + v * kLanes, narrow(integers[v]));
    sums += (Words)integers[v];
  }
  const int32_t sum = static_cast<int32_t>(lane_sum(sums));
  to.scales.data()[slot] = {scale, static_cast<float>(sum)};
}

// Fills one slot, and leaves in `block` what that missed.
template <int Vectors>
PQ_INLINE void round_dynamic(Floats (&block)[Vectors], Activations& to, int64_t slot) {
  Ints peaks = {};
  PQ_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Floats pair_sums = block[v] + exchange<1>(block[v]);
    peaks = larger(peaks, larger(magnitude_bits(block[v]), magnitude_bits(pair_sums)));
  }
  const float scale = scale_covering(peaks);
  Ints integers[Vectors];
  PQ_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    integers[v] = nearest(block[v] / scale);
    block[v] -= to_floats(integers[v]) * scale;
  }
  store_block(integers, scale, to, slot);
}

// Fills two slots.
template <int Vectors>
PQ_INLINE void round_static(const Floats (&block)[Vectors], float scale, Activations& to, int64_t slot) {
  Ints half[Vectors];
  Ints rest[Vectors];
  Floats nan_or_zero = {};  // clamping would hide an input that is not finite, so the scale carries it to the output
  PQ_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Ints integers = round_clamped(block[v], scale);
    half[v] = integers >> 1;
    rest[v] = integers - half[v];
    nan_or_zero += block[v] * 0.f;
  }
  store_block(half, scale + lane_sum(nan_or_zero), to, slot);
  store_block(rest, scale, to, slot + 1);
}

template <int BlockSize>
void round_blocks(const Matrix& matrix, const float* input, int64_t row, Activations& to) {
  constexpr int kVectors = BlockSize / kLanes;
  constexpr int kBlocksAhead = 4;
  int64_t slot = to.first_slot(row * to.terms_per_row);
  const int64_t rotated_inputs = matrix.rotated ? round_down(matrix.inputs, kRotationWidth) : 0;
  float run[kRotationWidth];
  for (int64_t index = 0; index < to.blocks; ++index, slot += to.block_stride) {
    prefetch_floats<BlockSize>(input, (index + kBlocksAhead) * BlockSize);
    const int64_t start = std::min(index * BlockSize, matrix.inputs);
    const float* values = input + start;
    if (start < rotated_inputs) {
      if (start % kRotationWidth == 0) rotate_run(values, run);
      values = run + start % kRotationWidth;
    }
    Floats block[kVectors];
    PQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int64_t first = std::min<int64_t>(v * kLanes, matrix.inputs - start);
      block[v] = load_some(values + first, matrix.inputs - start - first);
    }
    if (matrix.precision == Precision::kStatic8) {
      round_static(block, static_cast<float>(matrix.static_scale), to, slot);
    } else {
      round_dynamic(block, to, slot);
      if (matrix.precision == Precision::kDynamic16) round_dynamic(block, to, slot + 1);
    }
  }
}

// Rounds `input`, which is row number `row`, as `matrix` wants it.
inline void round_row(const Matrix& matrix, const float* input, int64_t row, Activations& to) {
  if (matrix.block == 64) {
    round_blocks<64>(matrix, input, row, to);
  } else if (matrix.block == 32) {
    round_blocks<32>(matrix, input, row, to);
  } else {
    round_blocks<16>(matrix, input, row, to);
  }
}

}  // namespace
PQ_END_TARGET

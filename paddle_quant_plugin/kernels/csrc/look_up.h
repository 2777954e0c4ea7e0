// Reads rows of a quantized embedding. Each is a column of its matrix, in the layout that matmul_int.h describes.
#pragma once
#include <algorithm>
#include <cstdint>

#include "api.h"
#include "matmul_int.h"
#include "parallel.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

template <int Bits>
void dequantize_column(const Matrix& matrix, int64_t column, float* output) {
  constexpr int kCodesPerWord = kWordBits / Bits;
  const uint32_t* word = static_cast<const uint32_t*>(matrix.data) + column / kPanel * panel_words(matrix);
  word += column % kPanel;
  for (int64_t first = 0; first < matrix.inputs; first += matrix.group) {
    const uint32_t scale_bits = *word & ~kZeroPointBits;
    const float scale = load<float>(&scale_bits);
    const int32_t zero_point = *word & kZeroPointBits;
    const uint32_t* codes = word + kPanel;
    for (int64_t i = 0; i < std::min(matrix.group, matrix.inputs - first); ++i) {
      // The low nibbles of a word's four bytes come first, and then the high ones.
      const int shift = i % 4 * 8 + i % kCodesPerWord / 4 * 4;
      const int32_t code = codes[i / kCodesPerWord * kPanel] >> shift & ((1 << Bits) - 1);
      output[first + i] = (code - zero_point) * scale;
    }
    word = codes + matrix.group / kCodesPerWord * kPanel;
  }
}

inline void run_look_up(const Matrix& matrix, const int64_t* columns, int64_t count, float* output) {
  parallel_rows(count, [&](int64_t row) {
    if (matrix.bits == 4) {
      dequantize_column<4>(matrix, columns[row], output + row * matrix.inputs);
    } else {
      dequantize_column<8>(matrix, columns[row], output + row * matrix.inputs);
    }
  });
}

}  // namespace
PQ_END_TARGET

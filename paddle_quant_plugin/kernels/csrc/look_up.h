// Reads rows of a quantized embedding. Each is a column of its matrix, in the layout that integer_tile.h describes.
#pragma once
#include <algorithm>
#include <cstdint>

#include "api.h"
#include "integer_tile.h"
#include "parallel.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

template <int Bits>
void dequantize_column(const Matrix& matrix, int64_t column, float* output) {
  const uint32_t* word = static_cast<const uint32_t*>(matrix.data) + column / kPanel * panel_words(matrix);
  word += column % kPanel;
  for (int64_t first = 0; first < matrix.inputs; first += matrix.group) {
    const uint32_t scale_bits = *word & ~kZeroPointBits;
    const float scale = load<float>(&scale_bits);
    const int32_t zero_point = *word & kZeroPointBits;
    const uint32_t* codes = word + kPanel;
    for (int64_t i = 0; i < std::min(matrix.group, matrix.inputs - first); ++i) {
      const uint32_t* run = codes + i / kRunCodes<Bits> * kRunLines<Bits> * kPanel;
      const uint32_t quad = load_quad<Bits, uint32_t>(run, i % kRunCodes<Bits> / 4);
      const int32_t code = quad >> (i % 4 * 8) & 0xff;
      output[first + i] = (code - zero_point) * scale;
    }
    word = codes + matrix.group * Bits / kWordBits * kPanel;
  }
}

inline void run_look_up(const Matrix& matrix, const int64_t* columns, int64_t count, float* output) {
  parallel_rows(count, [&](int64_t row) {
    with_bits(matrix, [&](auto bits) {
      dequantize_column<decltype(bits)::value>(matrix, columns[row], output + row * matrix.inputs);
    });
  });
}

}  // namespace
PQ_END_TARGET

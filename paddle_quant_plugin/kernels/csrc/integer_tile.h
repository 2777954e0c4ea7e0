// One register tile of weights of 4 to 8 bits times int8 activations.
//
// A panel of the weight is a run of groups. A group is one line of kPanel header words (a float32 scale whose
// lowest byte is the zero point), then lines of kPanel words of unsigned codes. kernels/layout.py has the details.
//
// A tile is the sums that stay in registers: Terms terms of the activations by Vectors vectors of a panel's columns,
// for each of Panels panels.
#pragma once
#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "activations.h"
#include "api.h"
#include "prefetch.h"
#include "primitives.h"
#include "support.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

constexpr int kWordBits = 32;
constexpr int64_t kLineBytes = kPanel * sizeof(uint32_t);
constexpr int kPanelVectors = kPanel / kLanes;
constexpr int32_t kZeroPointBits = 0xff;
constexpr uint32_t kLowNibbles = 0x0f0f0f0f;

inline int64_t panel_words(const Matrix& matrix) {
  const int64_t groups = divide_up(matrix.inputs, matrix.group);
  const int64_t group_lines = 1 + matrix.group * matrix.bits / kWordBits;
  return groups * group_lines * kPanel;
}

// Calls body with an integer matrix's bits as a constant.
template <class Body>
PQ_INLINE void with_bits(const Matrix& matrix, const Body& body) {
  switch (matrix.bits) {
    case 4:
      return body(std::integral_constant<int, 4>{});
    case 5:
      return body(std::integral_constant<int, 5>{});
    case 6:
      return body(std::integral_constant<int, 6>{});
    default:
      return body(std::integral_constant<int, 8>{});
  }
}

// So few terms leave enough registers for all of a panel's columns.
constexpr int kFewTerms = 2;
constexpr int tile_vectors(int64_t terms) { return terms <= kFewTerms ? kPanelVectors : kTileVectors; }

// Runs ahead of the matmul, one step for each line of weights that it reads.
struct WeightPrefetcher {
  uintptr_t address;
  uintptr_t stride;

  // A tile of few terms is decoding, and runs so little ahead that the first-level cache has room.
  template <int Panels, int Terms>
  PQ_INLINE void advance(int64_t words_between_panels) {
    PQ_UNROLL
    for (int p = 0; p < Panels; ++p) {
      const uintptr_t line = address + p * words_between_panels * sizeof(uint32_t);
      PQ_UNROLL
      for (int64_t byte = 0; byte < kLineBytes; byte += kCacheLineBytes) {
        if constexpr (Terms <= kFewTerms) {
          prefetch_to_read(line + byte);
        } else {
          prefetch_to_stream(line + byte);
        }
      }
    }
    address += stride;
  }
};

// Four consecutive activations, in every lane.
PQ_INLINE Ints splat_four(const int8_t* from) { return load<int32_t>(from) + Ints{}; }

// A run is the fewest lines that hold whole codes. With 5 or 6 bits, its last line has what lies above the nibbles.
template <int Bits>
constexpr int kRunCodes = kWordBits / (Bits % 4 ? Bits % 4 : Bits);
template <int Bits>
constexpr int kRunLines = kRunCodes<Bits> * Bits / kWordBits;

// Four consecutive codes of a run, as the bytes of a word, or of each word of a vector.
template <int Bits, class Packed>
PQ_INLINE Packed load_quad(const uint32_t* run, int quad) {
  if (Bits == 8) return load<Packed>(run);
  const Packed nibbles = (load<Packed>(run + quad / 2 * kPanel) >> (quad % 2 * 4)) & kLowNibbles;
  if (Bits == 4) return nibbles;
  constexpr uint32_t kAboveNibbles = ((1u << Bits) - 16) * 0x01010101u;
  const Packed rests = load<Packed>(run + (kRunLines<Bits> - 1) * kPanel);
  const int place = quad * (Bits - 4);
  const Packed at_fifth_bit = rests << std::max(4 - place, 0) >> std::max(place - 4, 0);
  return nibbles | (at_fifth_bit & kAboveNibbles);
}

inline Matrix with_8_bits(Matrix matrix) {
  matrix.bits = 8;
  return matrix;
}

// Copies a panel, with a byte for each code.
template <int Bits>
void widen_panel(const Matrix& matrix, const uint32_t* from, uint32_t* to) {
  for (int64_t groups_left = divide_up(matrix.inputs, matrix.group); groups_left > 0; --groups_left) {
    to = std::copy_n(from, kPanel, to);
    from += kPanel;
    for (int64_t run = 0; run < matrix.group / kRunCodes<Bits>; ++run, from += kRunLines<Bits> * kPanel) {
      PQ_UNROLL
      for (int quad = 0; quad < kRunCodes<Bits> / 4; ++quad, to += kPanel) {
        PQ_UNROLL
        for (int c = 0; c < kPanel; c += kLanes) {
          store(to + c, load_quad<Bits, Words>(from + c, quad));
        }
      }
    }
  }
}

// Adds one run of weights, times the activations, to the integer sums.
template <int Bits, int Terms, int Vectors>
PQ_INLINE void add_run(Ints (&sums)[Terms][Vectors], const uint32_t* run, const int8_t* activations) {
  PQ_UNROLL
  for (int quad = 0; quad < kRunCodes<Bits> / 4; ++quad) {
    Ints codes[Vectors];
    PQ_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      codes[v] = (Ints)load_quad<Bits, Words>(run + v * kLanes, quad);
    }
    PQ_UNROLL
    for (int t = 0; t < Terms; ++t) {
      const Ints inputs = splat_four(activations + t * kMaxBlock + 4 * quad);
      PQ_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        sums[t][v] = Bits > 4 ? dot8(sums[t][v], codes[v], inputs) : dot4(sums[t][v], codes[v], inputs);
        PQ_KEEP_IN_REGISTER(sums[t][v]);
      }
    }
  }
}

// What a header line says of one vector of columns.
struct Grid {
  Floats scale;
  Floats zero_point;  // as the dot product sees it
};

template <int Bits>
PQ_INLINE Grid load_grid(const uint32_t* header) {
  constexpr int kCodeOffset = Bits > 4 ? kDot8Offset : 0;
  const Ints word = load<Ints>(header);
  return {(Floats)(word & ~kZeroPointBits), to_floats((word & kZeroPointBits) - kCodeOffset)};
}

// Adds one block's integer sums to the float totals, [Terms][kPanel]. With codes c, zero point z and activations a,
// the sum of (c - z) * a is the sum of c * a, less z times the sum of a.
template <int Bits, int Terms, int Vectors>
PQ_INLINE void add_dequantized(const Ints (&sums)[Terms][Vectors], const uint32_t* header, const BlockScale* scales,
                               float* totals) {
  PQ_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Grid grid = load_grid<Bits>(header + v * kLanes);
    PQ_UNROLL
    for (int t = 0; t < Terms; ++t) {
      const Ints products = Bits > 4 ? sums[t][v] : finish_dot4(sums[t][v]);
      const Floats centered = to_floats(products) - grid.zero_point * scales[t].sum;
      float* total = totals + t * kPanel + v * kLanes;
      store(total, load<Floats>(total) + centered * scales[t].scale * grid.scale);
    }
  }
}

// Zeroing them all at once would become a string instruction, which is slow to start.
template <int Terms, int Vectors>
PQ_INLINE void clear(float* totals) {
  PQ_UNROLL
  for (int t = 0; t < Terms; ++t) {
    PQ_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      store(totals + t * kPanel + v * kLanes, Floats{});
    }
  }
}

// Lines of one or more panels that a tile reads side by side: a row for each panel.
using PanelLines = Strided<const uint32_t>;

// One tile, over all the inputs. `lines` start at its first column, and `slot` is its first term.
// The totals are [Panels][Terms][kPanel].
template <int Bits, int Panels, int Terms, int Vectors>
PQ_NOINLINE void integer_tile(const Matrix& matrix, PanelLines lines, const Activations& input, int64_t slot,
                              WeightPrefetcher& shared_prefetcher, float* totals) {
  WeightPrefetcher prefetcher = shared_prefetcher;  // a copy can stay in registers
  const int64_t block_runs = matrix.block / kRunCodes<Bits>;
  const int64_t group_blocks = matrix.group / matrix.block;
  const int64_t block_stride = input.block_stride;
  const int8_t* activations = input.values.data() + slot * kMaxBlock;
  const BlockScale* scales = input.scales.data() + slot;
  clear<Panels * Terms, Vectors>(totals);
  for (int64_t blocks_left = input.blocks; blocks_left > 0; blocks_left -= group_blocks) {
    const PanelLines headers = lines;
    lines.data += kPanel;
    prefetcher.advance<Panels, Terms>(lines.stride);
    for (int64_t block = 0; block < group_blocks; ++block) {
      Ints sums[Panels][Terms][Vectors] = {};
      for (int64_t i = 0; i < block_runs; ++i, lines.data += kRunLines<Bits> * kPanel) {
        PQ_UNROLL
        for (int step = 0; step < kRunLines<Bits>; ++step) {
          prefetcher.advance<Panels, Terms>(lines.stride);
        }
        PQ_UNROLL
        for (int p = 0; p < Panels; ++p) {
          add_run<Bits>(sums[p], lines[p], activations + i * kRunCodes<Bits>);
        }
      }
      PQ_UNROLL
      for (int p = 0; p < Panels; ++p) {
        add_dequantized<Bits>(sums[p], headers[p], scales, totals + p * Terms * kPanel);
      }
      activations += block_stride * kMaxBlock;
      scales += block_stride;
    }
  }
  shared_prefetcher = prefetcher;
}

// The usual int8 weight has one grid for each column, and whole blocks of activations. So may a narrower one.
inline bool has_one_group(const Matrix& matrix) { return matrix.group >= matrix.inputs && matrix.block == kMaxBlock; }

// Adds one block's integer sums to the totals, in the units of the weight's grid.
template <int Bits, int Terms, int Vectors>
PQ_INLINE void add_scaled(const Ints (&sums)[Terms][Vectors], const BlockScale* scales, float* totals) {
  PQ_UNROLL
  for (int t = 0; t < Terms; ++t) {
    PQ_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      float* total = totals + t * kPanel + v * kLanes;
      const Ints products = Bits > 4 ? sums[t][v] : finish_dot4(sums[t][v]);
      store(total, load<Floats>(total) + to_floats(products) * scales[t].scale);
    }
  }
}

// Turns such totals into the layer's output.
template <int Bits, int Terms, int Vectors>
PQ_INLINE void apply_grid(const uint32_t* header, const float (&input_sums)[Terms], float* totals) {
  PQ_UNROLL
  for (int v = 0; v < Vectors; ++v) {
    const Grid grid = load_grid<Bits>(header + v * kLanes);
    PQ_UNROLL
    for (int t = 0; t < Terms; ++t) {
      float* total = totals + t * kPanel + v * kLanes;
      store(total, (load<Floats>(total) - grid.zero_point * input_sums[t]) * grid.scale);
    }
  }
}

// The same tile for a weight of one group. It applies the grid once, at the end, so a block costs one multiplication.
template <int Bits, int Panels, int Terms, int Vectors>
PQ_NOINLINE void one_group_tile(PanelLines headers, const Activations& input, int64_t slot,
                                WeightPrefetcher& shared_prefetcher, float* totals) {
  WeightPrefetcher prefetcher = shared_prefetcher;
  const int64_t block_stride = input.block_stride;
  const int8_t* activations = input.values.data() + slot * kMaxBlock;
  const BlockScale* scales = input.scales.data() + slot;
  PanelLines lines = headers.from(0, kPanel);
  prefetcher.advance<Panels, Terms>(lines.stride);

  clear<Panels * Terms, Vectors>(totals);
  float input_sums[Terms] = {};
  for (int64_t blocks_left = input.blocks; blocks_left > 0; --blocks_left) {
    Ints sums[Panels][Terms][Vectors] = {};
    PQ_UNROLL
    for (int i = 0; i < kMaxBlock / kRunCodes<Bits>; ++i, lines.data += kRunLines<Bits> * kPanel) {
      PQ_UNROLL
      for (int step = 0; step < kRunLines<Bits>; ++step) {
        prefetcher.advance<Panels, Terms>(lines.stride);
      }
      PQ_UNROLL
      for (int p = 0; p < Panels; ++p) {
        add_run<Bits>(sums[p], lines[p], activations + i * kRunCodes<Bits>);
      }
    }
    PQ_UNROLL
    for (int t = 0; t < Terms; ++t) {
      input_sums[t] += scales[t].sum * scales[t].scale;
    }
    PQ_UNROLL
    for (int p = 0; p < Panels; ++p) {
      add_scaled<Bits>(sums[p], scales, totals + p * Terms * kPanel);
    }
    activations += block_stride * kMaxBlock;
    scales += block_stride;
  }
  shared_prefetcher = prefetcher;

  PQ_UNROLL
  for (int p = 0; p < Panels; ++p) {
    apply_grid<Bits, Terms, Vectors>(headers[p], input_sums, totals + p * Terms * kPanel);
  }
}

}  // namespace
PQ_END_TARGET

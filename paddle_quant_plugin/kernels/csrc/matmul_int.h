// Weights of 4 to 8 bits times int8 activations, a tile at a time.
#pragma once
#include <cstdint>

#include "activations.h"
#include "api.h"
#include "integer_tile.h"
#include "output.h"
#include "prefetch.h"
#include "primitives.h"
#include "support.h"
#include "target.h"

PQ_BEGIN_TARGET
namespace {

// The units of work in a matrix times some rows. Most are one panel each.
//
// Decoding waits for memory, which a core reads faster in several streams than in one. So for few terms the panels are
// cut into kStreams runs, and a bundle is one panel of each run: its own number, that plus `count`, and so on.
struct Bundles {
  int64_t panels;
  int64_t streams;
  int64_t count;

  Bundles(const Matrix& matrix, int64_t rows)
      : panels(divide_up(matrix.outputs, kPanel)),
        streams(matrix.bits != kFloatBits && rows * terms_per_row_of(matrix) <= kFewTerms ? kStreams : 1),
        count(divide_up(panels, streams)) {}

  // The last run may be shorter than the others.
  int64_t panels_in(int64_t bundle) const { return divide_up(panels - bundle, count); }

  PanelLines lines(const Matrix& matrix, int64_t bundle) const {
    const int64_t words = panel_words(matrix);
    return {static_cast<const uint32_t*>(matrix.data) + bundle * words, count * words};
  }
};

// Writes the totals of some terms, [Terms][kPanel], as the rows that they add up to.
template <int Terms>
PQ_INLINE void write_rows(const Matrix& matrix, const Activations& input, int64_t first_term, int64_t column,
                          float* totals, const Output& output) {
  if (input.terms_per_row == 1) {
    for (int t = 0; t < Terms; ++t) {
      output.write(matrix, first_term + t, column, totals + t * kPanel, kPanel);
    }
    return;
  }
  for (int t = 0; t + 1 < Terms; t += 2) {
    for (int c = 0; c < kPanel; ++c) {
      totals[t * kPanel + c] += totals[(t + 1) * kPanel + c];
    }
    output.write(matrix, (first_term + t) / 2, column, totals + t * kPanel, kPanel);
  }
}

// Computes Terms terms of one bundle, whose first panel starts at `column`.
template <int Bits, int Panels, int Terms>
PQ_INLINE void multiply_bundle(const Matrix& matrix, PanelLines lines, int64_t column, int64_t columns_between_panels,
                               const Activations& input, int64_t first_term, WeightPrefetcher& prefetcher,
                               const Output& output) {
  constexpr int kVectors = tile_vectors(Terms);
  for (int p = 0; p < Panels; ++p) {
    if (matrix.bias) prefetch_floats<kPanel>(matrix.bias, column + p * columns_between_panels);
    for (int t = 0; t < Terms; ++t) {
      output.prefetch_panel(input.row_of(first_term + t), column + p * columns_between_panels);
    }
  }
  alignas(kCacheLineBytes) float totals[Panels * Terms * kPanel];
  const int64_t slot = input.first_slot(first_term);
  for (int c = 0; c < kPanel; c += kVectors * kLanes) {
    if (has_one_group(matrix)) {
      one_group_tile<Bits, Panels, Terms, kVectors>(lines.from(0, c), input, slot, prefetcher, totals + c);
    } else {
      integer_tile<Bits, Panels, Terms, kVectors>(matrix, lines.from(0, c), input, slot, prefetcher, totals + c);
    }
  }
  for (int p = 0; p < Panels; ++p) {
    write_rows<Terms>(matrix, input, first_term, column + p * columns_between_panels, totals + p * Terms * kPanel,
                      output);
  }
}

// For bundles of several streams, whose terms all fit one tile.
template <int Bits>
void multiply_streams(const Matrix& matrix, const Bundles& bundles, Span some, const Activations& input, Span terms,
                      const Output& output) {
  constexpr uintptr_t kBytesAhead = 768;  // in each stream; further ahead is slower on AMD's cores
  for (int64_t bundle = some.begin; bundle < some.end; ++bundle) {
    const PanelLines lines = bundles.lines(matrix, bundle);
    WeightPrefetcher prefetcher{address_of(lines.data) + kBytesAhead, kLineBytes};
    with_constant<kFewTerms>(terms.size(), [&](auto count) {
      constexpr int kTerms = decltype(count)::value;
      const int64_t column = bundle * kPanel;
      const int64_t apart = bundles.count * kPanel;
      if (bundles.panels_in(bundle) == kStreams) {
        return multiply_bundle<Bits, kStreams, kTerms>(matrix, lines, column, apart, input, 0, prefetcher, output);
      }
      for (int64_t p = 0; p < bundles.panels_in(bundle); ++p) {
        prefetcher.address = address_of(lines[p]) + kBytesAhead;
        multiply_bundle<Bits, 1, kTerms>(matrix, lines.from(p, 0), column + p * apart, 0, input, 0, prefetcher, output);
      }
    });
  }
}

template <int Bits>
void multiply_panel(const Matrix& matrix, PanelLines lines, int64_t panel, const Activations& input, Span terms,
                    WeightPrefetcher prefetcher, const Output& output) {
  for (int64_t term = terms.begin; term < terms.end; term += kTileRows) {
    with_constant<kTileRows>(terms.end - term, [&](auto count) {
      multiply_bundle<Bits, 1, decltype(count)::value>(matrix, lines, panel * kPanel, 0, input, term, prefetcher,
                                                       output);
    });
  }
}

// For bundles of one panel, and any number of terms.
template <int Bits>
void multiply_panels(const Matrix& matrix, const Bundles& bundles, Span some, const Activations& input, Span terms,
                     const Output& output, uint32_t* wide_panel) {
  // One tile streams its panel from memory. Several find it in the cache, and each fetches its share of the next one.
  const int64_t tiles = divide_up(terms.size(), kTileRows) * (kPanelVectors / tile_vectors(terms.size()));
  const uintptr_t bytes_ahead = tiles == 1 ? kStreamAhead : panel_words(matrix) * sizeof(uint32_t);
  const uintptr_t prefetch_stride = divide_up(kLineBytes, tiles);
  // Codes of 5 or 6 bits are slow to unpack. A tall tile hides that, and short ones share a copy in 8 bits.
  const bool widens = Bits % 4 && kTileRows < 8 && tiles >= 8;

  for (int64_t panel = some.begin; panel < some.end; ++panel) {
    const PanelLines lines = bundles.lines(matrix, panel);
    const WeightPrefetcher prefetcher{address_of(lines.data) + bytes_ahead, prefetch_stride};
    if (widens) {
      widen_panel<Bits>(matrix, lines.data, wide_panel);
      multiply_panel<8>(with_8_bits(matrix), {wide_panel, 0}, panel, input, terms, prefetcher, output);
    } else {
      multiply_panel<Bits>(matrix, lines, panel, input, terms, prefetcher, output);
    }
  }
}

// Computes some rows of some bundles of the output. `wide_panel` has room for a panel of the matrix in 8 bits.
inline void integer_matmul(const Matrix& matrix, const Bundles& bundles, Span some, const Activations& input, Span rows,
                           const Output& output, uint32_t* wide_panel) {
  const Span terms{rows.begin * input.terms_per_row, rows.end * input.terms_per_row};
  with_bits(matrix, [&](auto bits) {
    if (bundles.streams > 1) {
      multiply_streams<decltype(bits)::value>(matrix, bundles, some, input, terms, output);
    } else {
      multiply_panels<decltype(bits)::value>(matrix, bundles, some, input, terms, output, wide_panel);
    }
  });
}

}  // namespace
PQ_END_TARGET

// Shares the matmuls of one input among the team of threads.
#pragma once
#include <algorithm>
#include <cstdint>

#include "activations.h"
#include "api.h"
#include "integer_tile.h"
#include "matmul_float.h"
#include "matmul_int.h"
#include "output.h"
#include "parallel.h"
#include "primitives.h"
#include "shares.h"
#include "support.h"
#include "target.h"
#include "team.h"

PQ_BEGIN_TARGET
namespace {

// Matrices that read one input, and whose outputs lie side by side.
struct Matrices {
  static constexpr int64_t kMost = 3;
  const Matrix* data;
  int64_t count;

  const Matrix& operator[](int64_t index) const { return data[index]; }
  int64_t inputs() const { return data[0].inputs; }

  int64_t outputs() const {
    int64_t total = 0;
    for (int64_t m = 0; m < count; ++m) {
      total += data[m].outputs;
    }
    return total;
  }

  int64_t bundles(int64_t rows) const {
    int64_t total = 0;
    for (int64_t m = 0; m < count; ++m) {
      total += Bundles(data[m], rows).count;
    }
    return total;
  }
};

// Has a waiting thread fetch the start of its share of the bundles, so that memory is read between two matmuls too.
inline void read_share_ahead(Matrices matrices, int64_t rows, int64_t thread) {
  constexpr int64_t kMostBytes = 256 << 10;  // well within any second-level cache
  int64_t first = share_of(matrices.bundles(rows), thread).begin;
  for (int64_t m = 0; m < matrices.count && first >= 0; ++m) {
    const Matrix& matrix = matrices[m];
    const Bundles bundles(matrix, rows);
    if (first < bundles.count && matrix.bits != kFloatBits) {
      const PanelLines lines = bundles.lines(matrix, first);
      const int64_t bytes_left = (bundles.count - first) * panel_words(matrix) * sizeof(uint32_t);
      const int64_t bytes = std::min(bytes_left, kMostBytes / bundles.streams);
      team::read_ahead(lines.data, bytes, bundles.streams, lines.stride * sizeof(uint32_t));
    }
    first -= bundles.count;
  }
}

// The `prepare` of an input that is ready as it is.
struct LeaveRow {
  void operator()(int64_t) const {}
};

class Projector {
 public:
  // Calls prepare(row) on each row of the input, just before it is rounded, and then multiplies.
  // The `following` matrices, if any, will be multiplied next.
  template <class Prepare>
  void run(Matrices matrices, ConstRows input, int64_t rows, const Prepare& prepare, const Output& output,
           Matrices following = {}) {
    reserve(matrices, rows);
    parallel_rows(rows, [&](int64_t row) {
      prepare(row);
      round_input(matrices, input[row], row);
    });
    const bool reads_weights_once = matrices[0].bits != kFloatBits && rows <= rows_per_task(matrices[0], rows);
    if (reads_weights_once) {
      multiply_in_shares(matrices, input, rows, output, following);
    } else {
      multiply_in_tasks(matrices, input, rows, output);
    }
  }

 private:
  // Gives each integer matrix its rounded input, which it shares with the one before if they round alike.
  void reserve(Matrices matrices, int64_t rows) {
    for (int64_t m = 0; m < matrices.count; ++m) {
      if (matrices[m].bits % 4) {
        wide_words_ = std::max(wide_words_, panel_words(with_8_bits(matrices[m])));
        wide_panels_.reserve(team::size() * wide_words_);
      }
      if (matrices[m].bits == kFloatBits) {
        scratch_.reserve(team::size() * kFloatScratch);
        input_of_[m] = nullptr;
      } else if (m > 0 && input_of_[m - 1] && round_alike(matrices[m - 1], matrices[m])) {
        input_of_[m] = input_of_[m - 1];
      } else {
        rounded_[m].reserve(matrices[m], rows);
        input_of_[m] = &rounded_[m];
      }
    }
  }

  PQ_INLINE void round_input(Matrices matrices, const float* values, int64_t row) {
    for (int64_t m = 0; m < matrices.count; ++m) {
      const bool has_own_input = input_of_[m] == &rounded_[m];
      if (has_own_input) round_row(matrices[m], values, row, rounded_[m]);
    }
  }

  void multiply_in_shares(Matrices matrices, ConstRows input, int64_t rows, const Output& output, Matrices following) {
    const auto multiply_some = [&](Span slice, int64_t thread) {
      multiply_slice(matrices, input, rows, {0, rows}, slice, output, thread);
    };
    const auto read_ahead = [&](int64_t thread) { read_share_ahead(following, rows, thread); };
    shares_.run(matrices.bundles(rows), multiply_some, read_ahead);
  }

  // A task is some rows by a slice of the bundles, which are numbered through all the matrices.
  void multiply_in_tasks(Matrices matrices, ConstRows input, int64_t rows, const Output& output) const {
    const int64_t bundles = matrices.bundles(rows);
    const int64_t task_rows = rows_per_task(matrices[0], rows);
    const int64_t slices = slice_count(matrices[0], rows, bundles);
    parallel(divide_up(rows, task_rows) * slices, [&](int64_t task, int64_t thread) {
      const int64_t first_row = task / slices * task_rows;
      const int64_t slice = task % slices;
      const Span own_rows{first_row, std::min(rows, first_row + task_rows)};
      const Span own_bundles{bundles * slice / slices, bundles * (slice + 1) / slices};
      multiply_slice(matrices, input, rows, own_rows, own_bundles, output, thread);
    });
  }

  void multiply_slice(Matrices matrices, ConstRows input, int64_t all_rows, Span rows, Span slice, Output output,
                      int64_t thread) const {
    int64_t bundles_before = 0;
    for (int64_t m = 0; m < matrices.count; ++m) {
      const Matrix& matrix = matrices[m];
      const Bundles bundles(matrix, all_rows);
      const Span some{std::max<int64_t>(slice.begin - bundles_before, 0),
                      std::min(slice.end - bundles_before, bundles.count)};
      if (some.size() > 0) {
        if (matrix.bits == kFloatBits) {
          float_matmul(matrix, input, rows, some, output, scratch_.data() + thread * kFloatScratch);
        } else {
          integer_matmul(matrix, bundles, some, *input_of_[m], rows, output,
                         wide_panels_.data() + thread * wide_words_);
        }
      }
      bundles_before += bundles.count;
      output.rows.data += matrix.outputs;
    }
  }

  // As many rows as keep their activations in the second-level cache, evenly shared and in whole tiles.
  static int64_t rows_per_task(const Matrix& matrix, int64_t rows) {
    constexpr int64_t kWholeTiles = 24;
    constexpr int64_t kMostIntegerRows = 8 * kWholeTiles;
    constexpr int64_t kCacheBytes = 400 << 10;
    static_assert(kWholeTiles % kTileRows == 0 && kMostFloatRows % kWholeTiles == 0);
    const int64_t most = matrix.bits == kFloatBits
                             ? kMostFloatRows
                             : std::clamp(kCacheBytes / matrix.inputs, kWholeTiles, kMostIntegerRows);
    const int64_t tasks = divide_up(rows, most);
    return round_up(divide_up(rows, tasks), kWholeTiles);
  }

  // Long slices stream best, but several a thread even out cores of unequal speed.
  static int64_t slice_count(const Matrix& matrix, int64_t rows, int64_t bundles) {
    constexpr int64_t kProductsPerSlice = 1 << 21;
    const int64_t products = bundles * kPanel * matrix.inputs * rows;
    const int64_t most_per_thread = matrix.bits == kFloatBits ? 1 : 4;
    const int64_t per_thread = std::clamp<int64_t>(products / kProductsPerSlice / team::size(), 1, most_per_thread);
    return std::min(bundles, team::size() * per_thread);
  }

  Activations rounded_[Matrices::kMost];
  const Activations* input_of_[Matrices::kMost];  // each matrix's entry of rounded_; null for a float matrix
  Buffer<float> scratch_;
  Buffer<uint32_t> wide_panels_;
  int64_t wide_words_ = 0;  // of each thread
  Shares shares_;
};

}  // namespace
PQ_END_TARGET

// Shares the matmuls of one input among the team.
class Projector {
 public:
  // Calls prepare(row) on each input row, then writes the matrices' outputs side by side.
  template <class Prepare>
  void run(const Matrix* matrices, int64_t count, ConstRows input, int64_t rows, const Prepare& prepare,
           const Output& output) {
    const Activations* rounded[kMostMatrices] = {};
    int64_t panels = 0;
    for (int64_t m = 0; m < count; ++m) {
      panels += divide_up(matrices[m].out, kPanel);
      if (matrices[m].bits == 32) {
        scratch_.reserve(team::size() * kFloatScratch);
      } else if (m > 0 && rounded[m - 1] && same_activations(matrices[m - 1], matrices[m])) {
        rounded[m] = rounded[m - 1];
      } else {
        activations_[m].shape(matrices[m], rows);
        rounded[m] = &activations_[m];
      }
    }
    parallel_rows(rows, [&](int64_t row) {
      prepare(row);
      for (int64_t m = 0; m < count; ++m) {
        if (rounded[m] == &activations_[m]) round_row(matrices[m], input[row], row, activations_[m]);
      }
    });

    const int64_t task_rows = rows_per_task(matrices[0], rows), slices = column_slices(matrices[0], rows, panels);
    parallel(divide_up(rows, task_rows) * slices, [&](int64_t task, int64_t thread) {
      const int64_t first_row = task / slices * task_rows, slice = task % slices;
      const Span row_span{first_row, std::min(rows, first_row + task_rows)};
      Span wanted{panels * slice / slices, panels * (slice + 1) / slices};
      Output target = output;
      for (int64_t m = 0; m < count; ++m) {
        const Matrix& matrix = matrices[m];
        const int64_t own = divide_up(matrix.out, kPanel);
        const Span span{std::max<int64_t>(wanted.begin, 0), std::min(wanted.end, own)};
        if (span.begin < span.end) {
          if (matrix.bits == 4) integer_matmul<4>(matrix, *rounded[m], row_span, span, target);
          else if (matrix.bits == 8) integer_matmul<8>(matrix, *rounded[m], row_span, span, target);
          else float_matmul(matrix, input, row_span, span, target, scratch_.data() + thread * kFloatScratch);
        }
        wanted = {wanted.begin - own, wanted.end - own};
        target.rows.data += matrix.out;
      }
    });
  }

 private:
  static constexpr int64_t kMostMatrices = 3;

  // As many rows as keep their activations in the second-level cache, evenly shared and in whole tiles.
  static int64_t rows_per_task(const Matrix& matrix, int64_t rows) {
    constexpr int64_t kWholeTiles = 24, kCacheBytes = 400 << 10;
    static_assert(kWholeTiles % kTileRows == 0 && kMostTaskRows % kWholeTiles == 0);
    const int64_t most = matrix.bits == 32 ? kMostTaskRows : std::clamp(kCacheBytes / matrix.in, kWholeTiles, 8 * kWholeTiles);
    return round_up(divide_up(rows, divide_up(rows, most)), kWholeTiles);
  }

  // Long runs stream best, but several a thread even out cores of unequal speed.
  static int64_t column_slices(const Matrix& matrix, int64_t rows, int64_t panels) {
    constexpr int64_t kProductsPerTask = 1 << 21;
    const int64_t work = panels * kPanel * matrix.in * rows / kProductsPerTask / team::size();
    return std::min(panels, team::size() * std::clamp<int64_t>(work, 1, matrix.bits == 32 ? 1 : 4));
  }

  Activations activations_[kMostMatrices];
  Buffer<float> scratch_;
};

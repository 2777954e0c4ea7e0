// Where a matmul's sums go.
struct Output {
  Rows rows;
  bool accumulate;  // add to what is there: the residual connection

  // Fetches a panel's share of a row while its sums are still being computed.
  PQ_INLINE void expect(int64_t row, int64_t column) const {
    const uintptr_t address = reinterpret_cast<uintptr_t>(rows[row] + column);
    __builtin_prefetch(reinterpret_cast<const void*>(address), 1);
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64), 1);
  }

  // Writes `count` sums from `column` on, less any that are padding.
  PQ_INLINE void write(const Matrix& matrix, int64_t row, int64_t column, const float* sums, int64_t count) const {
    const int64_t end = std::min(column + count, matrix.out);
    for (int64_t at = column; at < end; at += kLanes) {
      Floats value = load<Floats>(sums + at - column);
      if (matrix.bias) value += load_some(matrix.bias + at, end - at);
      if (accumulate) value += load_some(rows[row] + at, end - at);
      store_some(rows[row] + at, value, end - at);
    }
  }
};

struct Span {
  int64_t begin, end;
};

// Float products: attention, and the layers that a recipe leaves in float.
constexpr int kFloatRows = 6;

PQ_INLINE Floats load_as_floats(const float* from) { return load<Floats>(from); }
PQ_INLINE Floats load_as_floats(const int8_t* from) { return to_floats(widen(from)); }

template <int R, int V, class T>
__attribute__((noinline)) void float_tile(ConstRows a, Strided<const T> b, int64_t depth, Rows c, bool accumulate) {
  Floats sums[R][V];
  PQ_UNROLL for (int r = 0; r < R; ++r) {
    PQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] = accumulate ? load<Floats>(c[r] + v * kLanes) : Floats{};
  }
  for (int64_t k = 0; k < depth; ++k) {
    Floats right[V];
    PQ_UNROLL for (int v = 0; v < V; ++v) right[v] = load_as_floats(b[k] + v * kLanes);
    // Cached keys and values are read in order, straight from memory.
    if constexpr (R < kFloatRows) {
      PQ_UNROLL for (size_t at = 0; at < V * kLanes * sizeof(T); at += 64) {
        __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(b[k]) + kStreamAhead + at), 0, 2);
      }
    }
    PQ_UNROLL for (int r = 0; r < R; ++r) {
      const Floats left = splat(a[r][k]);
      PQ_UNROLL for (int v = 0; v < V; ++v) sums[r][v] += left * right[v];
    }
  }
  PQ_UNROLL for (int r = 0; r < R; ++r) {
    PQ_UNROLL for (int v = 0; v < V; ++v) store(c[r] + v * kLanes, sums[r][v]);
  }
}

// c[rows][columns] (+)= a[rows][depth] b[depth][columns]; columns is a multiple of kLanes.
template <class T>
void multiply(ConstRows a, Strided<const T> b, int64_t rows, int64_t depth, int64_t columns, Rows c, bool accumulate) {
  for (int64_t column = 0; column < columns; column += kFloatVectors * kLanes) {
    for (int64_t row = 0; row < rows; row += kFloatRows) {
      with_constant<kFloatRows>(rows - row, [&](auto height) {
        with_constant<kFloatVectors>((columns - column) / kLanes, [&](auto width) {
          float_tile<decltype(height)::value, decltype(width)::value>(a.from(row, 0), b.from(0, column), depth,
                                                                      c.from(row, column), accumulate);
        });
      });
    }
  }
}

constexpr int64_t kMostTaskRows = 528;
constexpr int64_t kStrip = 64, kStripDepth = 384, kRowsAhead = 8;
constexpr int64_t kFloatScratch = (kStripDepth + kMostTaskRows) * kStrip;

// Few rows: stream the weight in place, several of its rows at a time. Returns the first column left to do.
inline int64_t stream_weight(const Matrix& matrix, ConstRows input, Span rows, Span columns, const Output& output,
                             float* scratch) {
  constexpr int64_t kWide = kFloatScratch / kFloatRows / kStrip * kStrip, kDeep = 8;
  const ConstRows weight{static_cast<const float*>(matrix.data), matrix.out};
  const int64_t end = columns.end / kLanes * kLanes;
  for (int64_t column = columns.begin; column < end; column += kWide) {
    const Rows sums{scratch, std::min(kWide, end - column)};
    for (int64_t k = 0; k < matrix.in; k += kDeep) {
      multiply(input.from(rows.begin, k), weight.from(k, column), rows.end - rows.begin,
               std::min(kDeep, matrix.in - k), sums.stride, sums, k > 0);
    }
    for (int64_t r = rows.begin; r < rows.end; ++r) output.write(matrix, r, column, sums[r - rows.begin], sums.stride);
  }
  return end;
}

inline void float_matmul(const Matrix& matrix, ConstRows input, Span rows, Span panels, const Output& output,
                         float* scratch) {
  const ConstRows weight{static_cast<const float*>(matrix.data), matrix.out};
  Span columns{panels.begin * kPanel, std::min(panels.end * kPanel, matrix.out)};
  if (rows.end - rows.begin <= kFloatRows) columns.begin = stream_weight(matrix, input, rows, columns, output, scratch);
  const Rows strip{scratch, kStrip}, sums{scratch + kStripDepth * kStrip, kStrip};
  for (int64_t column = columns.begin; column < columns.end; column += kStrip) {
    const int64_t width = std::min(kStrip, columns.end - column);
    for (int64_t k = 0; k < matrix.in; k += kStripDepth) {
      const int64_t depth = std::min(kStripDepth, matrix.in - k);
      for (int64_t i = 0; i < depth; ++i) {
        const float* coming = weight[std::min(k + i + kRowsAhead, matrix.in - 1)] + column;
        for (int64_t c = 0; c < width; c += 16) __builtin_prefetch(coming + c);
        for (int64_t c = 0; c < width; c += kLanes) store(strip[i] + c, load_some(weight[k + i] + column + c, width - c));
      }
      multiply(input.from(rows.begin, k), ConstRows{strip.data, kStrip}, rows.end - rows.begin, depth,
               round_up(width, kLanes), sums, k > 0);
    }
    for (int64_t r = rows.begin; r < rows.end; ++r) {
      for (int64_t c = 0; c < width; c += kPanel) output.expect(std::min(r + kRowsAhead, rows.end - 1), column + c);
      output.write(matrix, r, column, sums[r - rows.begin], width);
    }
  }
}

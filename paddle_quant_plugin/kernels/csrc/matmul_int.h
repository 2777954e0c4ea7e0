// int4 and int8 weights times int8 activations.
//
// A panel of the weight is a run of groups. A group is one line of kPanel header words (a float32 scale whose
// lowest byte is the zero point), then lines of kPanel words that hold 4 or 8 unsigned codes each.
constexpr int64_t kLineBytes = 4 * kPanel;
constexpr int64_t kStreamAhead = 4096;

inline int64_t panel_words(const Matrix& matrix) {
  return divide_up(matrix.in, matrix.group) * (1 + matrix.group * matrix.bits / 32) * kPanel;
}

// Asks for weights before they are needed. The address is an integer because it may run past the matrix.
struct Prefetcher {
  uintptr_t address, stride;
  PQ_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64), 0, 2);
    address += stride;
  }
};

PQ_INLINE Ints four_activations(const int8_t* from) { return load<int32_t>(from) + Ints{}; }

// Adds one line of weights, times the activations of R planes, to the sums.
template <int Bits, int R, int V>
PQ_INLINE void add_line(Ints (&sums)[R][V], const uint32_t* line, const int8_t* values) {
  PQ_UNROLL for (int half = 0; half < 8 / Bits; ++half) {
    Ints codes[V];
    PQ_UNROLL for (int v = 0; v < V; ++v) {
      const Words packed = load<Words>(line + v * kLanes);
      codes[v] = (Ints)(Bits == 8 ? packed : (packed >> (4 * half)) & 0x0f0f0f0fu);
    }
    PQ_UNROLL for (int r = 0; r < R; ++r) {
      const Ints inputs = four_activations(values + r * kMaxBlock + 4 * half);
      PQ_UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = Bits == 8 ? dot8(sums[r][v], codes[v], inputs) : dot4(sums[r][v], codes[v], inputs);
        PQ_KEEP_IN_REGISTER(sums[r][v]);
      }
    }
  }
}

// R planes times V vectors of a panel's columns, over the whole input width.
template <int Bits, int R, int V>
__attribute__((noinline)) void integer_tile(const Matrix& matrix, const uint32_t* line, const Activations& input,
                                            int64_t slot, Prefetcher& shared_prefetcher, float* totals) {
  Prefetcher prefetcher = shared_prefetcher;
  const int64_t lines = matrix.block * Bits / 32, group_blocks = matrix.group / matrix.block;
  const int64_t next_block = input.tile_planes;
  const int8_t* values = input.values.data() + slot * kMaxBlock;
  const BlockScale* scales = input.scales.data() + slot;
  for (int64_t left = input.blocks; left > 0; left -= group_blocks) {
    const uint32_t* header = line;
    line += kPanel;
    prefetcher.advance();
    for (int64_t b = 0; b < group_blocks; ++b, values += next_block * kMaxBlock, scales += next_block) {
      Ints sums[R][V] = {};
      for (int64_t i = 0; i < lines; ++i, line += kPanel) {
        prefetcher.advance();
        add_line<Bits>(sums, line, values + i * (32 / Bits));
      }
      PQ_UNROLL for (int v = 0; v < V; ++v) {
        const Ints word = load<Ints>(header + v * kLanes);
        const Floats step = (Floats)(word & ~0xff), zero = to_floats((word & 0xff) - (Bits == 8 ? kDot8Offset : 0));
        PQ_UNROLL for (int r = 0; r < R; ++r) {
          const Floats exact = to_floats(Bits == 8 ? sums[r][v] : finish_dot4(sums[r][v])) - zero * scales[r].sum;
          float* total = totals + r * kPanel + v * kLanes;
          store(total, load<Floats>(total) + exact * scales[r].step * step);
        }
      }
    }
  }
  shared_prefetcher = prefetcher;
}

constexpr int tile_vectors(int64_t planes) { return planes <= 2 ? kPanel / kLanes : kTileVectors; }

template <int Bits>
void integer_matmul(const Matrix& matrix, const Activations& input, Span rows, Span panels, const Output& output) {
  const int64_t words = panel_words(matrix), first = rows.begin * input.planes, last = rows.end * input.planes;
  // With several passes over a panel, each fetches its share of the next one.
  const int64_t passes = divide_up(last - first, kTileRows) * (kPanel / kLanes / tile_vectors(last - first));
  for (int64_t p = panels.begin; p < panels.end; ++p) {
    const uint32_t* panel = static_cast<const uint32_t*>(matrix.data) + p * words;
    Prefetcher prefetcher{reinterpret_cast<uintptr_t>(panel) + (passes == 1 ? kStreamAhead : 4 * words),
                          static_cast<uintptr_t>(divide_up(kLineBytes, passes))};
    for (int64_t plane = first; plane < last; plane += kTileRows) {
      with_constant<kTileRows>(last - plane, [&](auto count) {
        constexpr int R = decltype(count)::value, V = tile_vectors(R);
        alignas(64) float totals[R * kPanel] = {};
        for (int r = 0; r < R; ++r) output.expect((plane + r) >> (input.planes - 1), p * kPanel);
        for (int column = 0; column < kPanel; column += V * kLanes) {
          integer_tile<Bits, R, V>(matrix, panel + column, input, input.first_slot(plane), prefetcher, totals + column);
        }
        if (input.planes == 1) {
          for (int r = 0; r < R; ++r) output.write(matrix, plane + r, p * kPanel, totals + r * kPanel, kPanel);
          return;
        }
        for (int r = 0; r + 1 < R; r += 2) {
          for (int c = 0; c < kPanel; ++c) totals[r * kPanel + c] += totals[(r + 1) * kPanel + c];
          output.write(matrix, (plane + r) / 2, p * kPanel, totals + r * kPanel, kPanel);
        }
      });
    }
  }
}

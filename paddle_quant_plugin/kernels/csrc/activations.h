// Rounds a matmul's input to int8, a scale per block.
//
// Invariant: two neighbouring integers, and their sum, all lie within 128 of zero. A pair of u8 x s8 products is
// then at most 255 * 128, so 16-bit multiply-adds never saturate. Where one such plane of integers is not
// enough, a row becomes two planes, whose results are added.
constexpr int64_t kMaxBlock = 64;

struct BlockScale {
  float step, sum;
};

struct Activations {
  Buffer<int8_t> values;      // [tile][block][plane in tile][kMaxBlock]
  Buffer<BlockScale> scales;  // [tile][block][plane in tile]
  int64_t blocks, planes;

  void shape(const Matrix& matrix, int64_t rows) {
    blocks = round_up(matrix.in, matrix.group) / matrix.block;
    planes = matrix.precision == kDynamic8 ? 1 : 2;
    tile_planes = std::min<int64_t>(kTileRows, rows * planes);
    const int64_t slots = round_up(rows * planes, tile_planes) * blocks;
    values.reserve(slots * kMaxBlock);
    scales.reserve(slots);
  }
  int64_t first_slot(int64_t plane) const { return plane / kTileRows * blocks * kTileRows + plane % kTileRows; }
  int64_t tile_planes;  // slots from one block to the next
};

inline bool same_activations(const Matrix& a, const Matrix& b) {
  return a.precision == b.precision && a.block == b.block && a.step == b.step &&
         round_up(a.in, a.group) == round_up(b.in, b.group);
}

template <int Count>
PQ_INLINE void emit(const Ints (&integers)[Count], float step, Activations& to, int64_t slot) {
  Words sum = {};
  PQ_UNROLL for (int v = 0; v < Count; ++v) {
    store(to.values.data() + slot * kMaxBlock + v * kLanes, narrow(integers[v]));
    sum += (Words)integers[v];
  }
  to.scales.data()[slot] = {step, static_cast<float>(static_cast<int32_t>(lane_sum(sum)))};
}

// Emits one plane, and leaves in `block` what it missed.
template <int Count>
PQ_INLINE void round_dynamic(Floats (&block)[Count], Activations& to, int64_t slot) {
  Ints peak = {};  // compared as integers, so that a NaN wins and reaches the output
  PQ_UNROLL for (int v = 0; v < Count; ++v) {
    const Floats pairs = block[v] + exchange<1>(block[v], Lanes{});
    peak = larger(peak, larger((Ints)magnitude(block[v]), (Ints)magnitude(pairs)));
  }
  const int32_t bits = larger(lane_max(peak), 0x03800000);  // 2^-120 keeps the step a normal number
  const float step = load<float>(&bits) / 127.f;
  Ints integers[Count];
  PQ_UNROLL for (int v = 0; v < Count; ++v) {
    integers[v] = nearest(block[v] / step);
    block[v] -= to_floats(integers[v]) * step;
  }
  emit(integers, step, to, slot);
}

template <int Count>
PQ_INLINE void round_static(const Floats (&block)[Count], float step, Activations& to, int64_t slot) {
  Ints half[Count], rest[Count];
  Floats poison = {};  // zero, or NaN if the input is not finite
  PQ_UNROLL for (int v = 0; v < Count; ++v) {
    const Ints integers = nearest(clamp(block[v] / step, 127.f));
    half[v] = integers >> 1;
    rest[v] = integers - half[v];
    poison += block[v] * 0.f;
  }
  emit(half, step + lane_sum(poison), to, slot);
  emit(rest, step, to, slot + 1);
}

template <int Count>
void round_blocks(const Matrix& matrix, const float* input, int64_t row, Activations& to) {
  int64_t slot = to.first_slot(row * to.planes);
  for (int64_t b = 0; b < to.blocks; ++b, slot += to.tile_planes) {
    Floats block[Count];
    prefetch<Count * kLanes>(input, (b + 4) * Count * kLanes);
    PQ_UNROLL for (int v = 0; v < Count; ++v) {
      const int64_t at = std::min((b * Count + v) * kLanes, matrix.in);
      block[v] = load_some(input + at, matrix.in - at);
    }
    if (matrix.precision == kStatic8) {
      round_static(block, static_cast<float>(matrix.step), to, slot);
    } else {
      round_dynamic(block, to, slot);
      if (matrix.precision == kDynamic16) round_dynamic(block, to, slot + 1);
    }
  }
}

inline void round_row(const Matrix& matrix, const float* input, int64_t row, Activations& to) {
  if (matrix.block == 64) round_blocks<64 / kLanes>(matrix, input, row, to);
  else if (matrix.block == 32) round_blocks<32 / kLanes>(matrix, input, row, to);
  else round_blocks<16 / kLanes>(matrix, input, row, to);
}

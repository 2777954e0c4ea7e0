// Norms, activation functions and the rotary embedding, on one row.
inline void normalize(const Norm& norm, const float* input, int64_t width, float* output) {
  float mean = 0;
  if (norm.centered) {
    Floats sum = {};
    for (int64_t i = 0; i < width; i += kLanes) sum += load_some(input + i, width - i);
    mean = lane_sum(sum) / width;
  }
  Floats squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats deviation = load_some(input + i, width - i) - mean;
    squares += lane_numbers(Lanes{}) < static_cast<int32_t>(width - i) ? deviation * deviation : Floats{};
  }
  const float factor = 1.f / __builtin_sqrtf(lane_sum(squares) / width + static_cast<float>(norm.epsilon));
  const float offset = static_cast<float>(norm.weight_offset);
  for (int64_t i = 0; i < width; i += kLanes) {
    Floats value = (load_some(input + i, width - i) - mean) * factor * (load_some(norm.weight + i, width - i) + offset);
    if (norm.bias) value += load_some(norm.bias + i, width - i);
    store_some(output + i, value, width - i);
  }
}

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun.
PQ_INLINE Floats normal_cdf(Floats x) {
  const Floats z = magnitude(x) * 0.70710678f, t = 1.f / (1.f + 0.3275911f * z);
  const Floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const Floats tail = 0.5f * series * exponential(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

PQ_INLINE Floats activation(int64_t kind, Floats x) {
  switch (kind) {
    case kSilu: return x / (1.f + exponential(-x));
    case kGelu: return x * normal_cdf(x);
    case kGeluTanh: return x / (1.f + exponential(-1.59576912f * (x + 0.044715f * x * x * x)));
    default: return x < 0.f ? Floats{} : x;
  }
}

// In place. A gated row holds the gate, then the values that it multiplies.
inline void activate(const Block& block, float* row) {
  const int64_t width = block.down.in;
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch<kLanes>(row, i + 256);
    if (block.gated) prefetch<kLanes>(row, width + i + 256);
    Floats value = activation(block.activation, load_some(row + i, width - i));
    if (block.gated) value *= load_some(row + width + i, width - i);
    store_some(row + i, value, width - i);
  }
}

inline void rotate(float* head, const float* rotary, int64_t head_dim) {
  const int64_t half = head_dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const Floats x = load_some(head + i, half - i), y = load_some(head + half + i, half - i);
    const Floats cosine = load_some(rotary + i, half - i), sine = load_some(rotary + half + i, half - i);
    store_some(head + i, x * cosine - y * sine, half - i);
    store_some(head + half + i, y * cosine + x * sine, half - i);
  }
}

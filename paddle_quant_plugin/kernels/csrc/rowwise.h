// Norms, activation functions and the rotary embedding, on one row.
#pragma once
#include <cstdint>

#include "api.h"
#include "prefetch.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

PQ_INLINE float mean_of(const float* row, int64_t width) {
  Floats sums = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    sums += load_some(row + i, width - i);
  }
  return lane_sum(sums) / width;
}

PQ_INLINE float mean_square_about(float center, const float* row, int64_t width) {
  Floats squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats deviation = load_some(row + i, width - i) - center;
    squares += first_lanes(width - i) ? deviation * deviation : Floats{};
  }
  return lane_sum(squares) / width;
}

// Layer norm or RMS norm. `output` may be `input`.
inline void normalize(const Norm& norm, const float* input, int64_t width, float* output) {
  const float center = norm.centered ? mean_of(input, width) : 0;
  const float mean_square = mean_square_about(center, input, width);
  const float factor = 1.f / __builtin_sqrtf(mean_square + static_cast<float>(norm.epsilon));
  const float weight_offset = static_cast<float>(norm.weight_offset);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Floats normalized = (load_some(input + i, width - i) - center) * factor;
    Floats value = normalized * (load_some(norm.weight + i, width - i) + weight_offset);
    if (norm.bias) value += load_some(norm.bias + i, width - i);
    store_some(output + i, value, width - i);
  }
}

// The normal distribution function, from formula 7.1.26 of Abramowitz and Stegun, whose coefficients these are.
PQ_INLINE Floats normal_cdf(Floats x) {
  constexpr float kSqrtHalf = 0.70710678f;
  const Floats z = magnitude(x) * kSqrtHalf;
  const Floats t = 1.f / (1.f + 0.3275911f * z);
  Floats series = t * 1.061405429f;
  series = t * (series - 1.453152027f);
  series = t * (series + 1.421413741f);
  series = t * (series - 0.284496736f);
  series = t * (series + 0.254829592f);
  const Floats tail = 0.5f * series * exponential(-z * z);
  return x < 0.f ? tail : 1.f - tail;
}

// The tanh approximation of GELU, written with (1 + tanh(u)) / 2 = 1 / (1 + e^-2u).
PQ_INLINE Floats gelu_tanh(Floats x) {
  constexpr float kTwiceSqrt2OverPi = 1.59576912f;
  constexpr float kCubic = 0.044715f;
  return x / (1.f + exponential(-kTwiceSqrt2OverPi * (x + kCubic * x * x * x)));
}

PQ_INLINE Floats apply(Nonlinearity function, Floats x) {
  switch (function) {
    case Nonlinearity::kSilu:
      return x / (1.f + exponential(-x));
    case Nonlinearity::kGelu:
      return x * normal_cdf(x);
    case Nonlinearity::kGeluTanh:
      return gelu_tanh(x);
    case Nonlinearity::kRelu:
    default:
      return x < 0.f ? Floats{} : x;
  }
}

// In place. A gated row holds the gate, then the values that it multiplies.
inline void activate(const Block& block, float* row) {
  constexpr int64_t kFloatsAhead = 256;
  const int64_t width = block.down.inputs;
  for (int64_t i = 0; i < width; i += kLanes) {
    prefetch_floats<kLanes>(row, i + kFloatsAhead);
    if (block.gated) prefetch_floats<kLanes>(row, width + i + kFloatsAhead);
    Floats value = apply(block.activation, load_some(row + i, width - i));
    if (block.gated) value *= load_some(row + width + i, width - i);
    store_some(row + i, value, width - i);
  }
}

// In place. Element i of the head's first half turns with element i of its second. `rotary` is cosines, then sines.
inline void rotate(float* head, const float* rotary, int64_t head_dim) {
  const int64_t half = head_dim / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const Floats x = load_some(head + i, half - i);
    const Floats y = load_some(head + half + i, half - i);
    const Floats cosine = load_some(rotary + i, half - i);
    const Floats sine = load_some(rotary + half + i, half - i);
    store_some(head + i, x * cosine - y * sine, half - i);
    store_some(head + half + i, y * cosine + x * sine, half - i);
  }
}

// The same, where each even element turns with the next.
inline void rotate_neighbours(float* head, const float* rotary, int64_t head_dim) {
  const int64_t half = head_dim / 2;
  for (int64_t i = 0; i < half; ++i) {
    const float x = head[2 * i];
    const float y = head[2 * i + 1];
    head[2 * i] = x * rotary[i] - y * rotary[half + i];
    head[2 * i + 1] = y * rotary[i] + x * rotary[half + i];
  }
}

}  // namespace
PQ_END_TARGET

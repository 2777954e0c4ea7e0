// Rotates one run of a matmul's input, as numerics/rotation.py does.
#pragma once
#include <array>
#include <cstdint>

#include "api.h"
#include "target.h"
#include "vectors.h"

PQ_BEGIN_TARGET
namespace {

constexpr int kRunVectors = kRotationWidth / kLanes;

// The signs, times the factor that makes the transform orthogonal.
constexpr auto kRotationFactors = [] {
  static_assert(kRotationWidth == 8 * 8);
  std::array<float, kRotationWidth> factors{};
  for (int i = 0; i < kRotationWidth; ++i) {
    factors[i] = (kRotationSignBits >> i & 1 ? -1.f : 1.f) / 8;
  }
  return factors;
}();

// Each pair of lanes that are Distance apart becomes its sum and its difference, and so on for every greater distance.
template <int Distance = 1>
PQ_INLINE Floats butterflies_within(Floats vector) {
  if constexpr (Distance == kLanes) {
    return vector;
  } else {
    const Floats signs = (lane_numbers(EveryLane{}) & Distance) ? splat(-1.f) : splat(1.f);
    return butterflies_within<2 * Distance>(exchange<Distance>(vector) + signs * vector);
  }
}

PQ_INLINE void rotate_run(const float* input, float* output) {
  Floats run[kRunVectors];
  PQ_UNROLL
  for (int v = 0; v < kRunVectors; ++v) {
    run[v] = butterflies_within(load<Floats>(input + v * kLanes) * load<Floats>(&kRotationFactors[v * kLanes]));
  }
  PQ_UNROLL
  for (int distance = 1; distance < kRunVectors; distance *= 2) {
    PQ_UNROLL
    for (int v = 0; v < kRunVectors; ++v) {
      if (v & distance) continue;
      const Floats first = run[v];
      run[v] = first + run[v | distance];
      run[v | distance] = first - run[v | distance];
    }
  }
  __builtin_memcpy(output, run, sizeof run);
}

}  // namespace
PQ_END_TARGET

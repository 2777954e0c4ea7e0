// Vector types and arithmetic for any width. The including file defines kLanes.
typedef float Floats __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef int8_t Bytes __attribute__((vector_size(kLanes)));
using Lanes = std::make_integer_sequence<int, kLanes>;

template <class Vector>
PQ_INLINE Vector load(const void* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
PQ_INLINE void store(void* to, Vector vector) {
  __builtin_memcpy(to, &vector, sizeof vector);
}

// Reads min(count, kLanes) values; the other lanes are zero.
PQ_INLINE Floats load_some(const float* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return load<Floats>(from);
  float padded[kLanes] = {};
  for (int64_t lane = 0; lane < count; ++lane) padded[lane] = from[lane];
  return load<Floats>(padded);
}

PQ_INLINE void store_some(float* to, Floats vector, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, vector);
  for (int64_t lane = 0; lane < count; ++lane) to[lane] = vector[lane];
}

PQ_INLINE Floats splat(float value) { return value - Floats{}; }
PQ_INLINE Floats to_floats(Ints vector) { return __builtin_convertvector(vector, Floats); }
PQ_INLINE Floats magnitude(Floats vector) { return (Floats)((Ints)vector & 0x7fffffff); }

template <class Vector>
PQ_INLINE Vector larger(Vector a, Vector b) {
  return a > b ? a : b;
}

template <int... Lane>
PQ_INLINE Ints lane_numbers(std::integer_sequence<int, Lane...>) {
  return Ints{Lane...};
}

// Exchanges the lanes that are Distance apart.
template <int Distance, class Vector, int... Lane>
PQ_INLINE Vector exchange(Vector vector, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
#else
  return __builtin_shuffle(vector, Ints{(Lane ^ Distance)...});
#endif
}

template <int Distance = kLanes / 2, class Vector>
PQ_INLINE auto lane_sum(Vector vector) {
  if constexpr (Distance == 0) return +vector[0];
  else return lane_sum<Distance / 2>(vector + exchange<Distance>(vector, Lanes{}));
}

template <int Distance = kLanes / 2, class Vector>
PQ_INLINE auto lane_max(Vector vector) {
  if constexpr (Distance == 0) return +vector[0];
  else return lane_max<Distance / 2>(larger(vector, exchange<Distance>(vector, Lanes{})));
}

// Rounds half to even, for magnitudes under 2^22. Unlike a cast, it is defined for NaN.
PQ_INLINE Ints nearest(Floats vector) { return (Ints)((Words)(vector + 12582912.f) - 0x4b400000u); }

PQ_INLINE Floats clamp(Floats vector, float limit) {
  vector = vector > limit ? splat(limit) : vector;
  return vector < -limit ? splat(-limit) : vector;
}

// e^x = 2^n e^r, with a Taylor series for |r| <= ln(2) / 2. Results that would be subnormal are zero.
PQ_INLINE Floats exponential(Floats x) {
  const Floats bounded = clamp(x, 80.f);
  const Ints n = nearest(bounded * 1.44269504f);
  const Floats r = bounded - to_floats(n) * 0.693359375f + to_floats(n) * 2.12194440e-4f;
  Floats series = r * (1.f / 720) + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  return x < -80.f ? Floats{} : series * (Floats)(((Words)n + 127u) << 23);
}

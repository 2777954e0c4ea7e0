// What AVX2 and AVX-VNNI share.
constexpr int kLanes = 8, kTileRows = 4, kTileVectors = 2, kFloatVectors = 2, kDot8Offset = 0;
#include "vectors.h"

PQ_INLINE Ints widen(const int8_t* from) { return (Ints)_mm256_cvtepi8_epi32(_mm_set1_epi64x(load<int64_t>(from))); }

PQ_INLINE Bytes narrow(Ints vector) {
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)vector), _mm256_extracti128_si256((__m256i)vector, 1));
  const __m128i bytes = _mm_packs_epi16(halves, halves);
  return load<Bytes>(&bytes);
}

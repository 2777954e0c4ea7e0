// What AVX-512 with and without VNNI share.
constexpr int kLanes = 16, kTileRows = 8, kTileVectors = 2, kFloatVectors = 4, kDot8Offset = 0;
#include "vectors.h"

PQ_INLINE Bytes narrow(Ints vector) { return __builtin_convertvector(vector, Bytes); }

PQ_INLINE Ints widen(const int8_t* from) {
#if defined(PQ_EMULATE)  // SIMDe 0.7 lacks this one
  return __builtin_convertvector(load<Bytes>(from), Ints);
#else
  return (Ints)_mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from));
#endif
}

// Any CPU: correct, and several times slower than the others.
#include "prelude.h"

namespace {
constexpr int kLanes = 4, kTileRows = 2, kTileVectors = 8, kFloatVectors = 2, kDot8Offset = 0;
#include "vectors.h"

PQ_INLINE Ints dot8(Ints sums, Ints codes, Ints inputs) {
  PQ_UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sums += (codes >> shift & 0xff) * ((Ints)((Words)inputs << (24 - shift)) >> 24);
  }
  return sums;
}
PQ_INLINE Ints dot4(Ints sums, Ints codes, Ints inputs) { return dot8(sums, codes, inputs); }
PQ_INLINE Ints finish_dot4(Ints sums) { return sums; }

PQ_INLINE Ints widen(const int8_t* from) { return __builtin_convertvector(load<Bytes>(from), Ints); }
PQ_INLINE Bytes narrow(Ints vector) { return __builtin_convertvector(vector, Bytes); }

#include "kernels.h"
}  // namespace

extern const Kernels generic_kernels = {"generic", run_matmul, run_blocks};

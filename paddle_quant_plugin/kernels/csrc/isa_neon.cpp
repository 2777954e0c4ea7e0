// Arm NEON with the dot product extension.
#if defined(__aarch64__)
#include "prelude.h"

#if defined(__clang__)
PQ_BEGIN_TARGET("dotprod")
#else
PQ_BEGIN_TARGET("arch=armv8.2-a+dotprod")
#endif
namespace {
constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 4, kFloatVectors = 4, kDot8Offset = 128;
#include "vectors.h"

PQ_INLINE Ints dot4(Ints sums, Ints codes, Ints inputs) {
  return (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)codes, (int8x16_t)inputs);
}
PQ_INLINE Ints finish_dot4(Ints sums) { return sums; }
// The instruction is signed by signed; flipping the top bit of a code subtracts 128 from it.
PQ_INLINE Ints dot8(Ints sums, Ints codes, Ints inputs) { return dot4(sums, (Ints)((Words)codes ^ 0x80808080u), inputs); }

PQ_INLINE Ints widen(const int8_t* from) {
  return (Ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_s32(load<int32_t>(from)))));
}
PQ_INLINE Bytes narrow(Ints vector) { return __builtin_convertvector(vector, Bytes); }

#include "kernels.h"
}  // namespace
PQ_END_TARGET

extern const Kernels neon_kernels = {"neon", run_matmul, run_blocks};
#endif

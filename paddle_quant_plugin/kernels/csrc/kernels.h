// The kernels, written once. Each isa_*.cpp includes vectors.h, defines these, and then includes this file:
//
//   kTileRows, kTileVectors, kFloatVectors   register tile sizes
//   dot8(sums, codes, inputs)                adds four u8 x s8 products to each lane, the codes less kDot8Offset
//   dot4, finish_dot4                        the same for codes under 16, in any form that finish_dot4 makes int32
//   widen, narrow                            between int8 and int32 lanes
#include "support.h"
#include "activations.h"
#include "output.h"
#include "matmul_int.h"
#include "matmul_float.h"
#include "project.h"
#include "rowwise.h"
#include "cache.h"
#include "attention.h"
#include "block.h"

void run_matmul(const Matrix& matrix, const float* input, int64_t rows, float* output) {
  Projector().run(&matrix, 1, {input, matrix.in}, rows, [](int64_t) {}, {{output, matrix.out}, false});
}

void run_blocks(const Block* blocks, const Cache* caches, int64_t count, const Pass& pass) {
  BlockRunner runner(pass);
  for (int64_t index = 0; index < count; ++index) runner.run(blocks[index], caches[index], index == count - 1);
}

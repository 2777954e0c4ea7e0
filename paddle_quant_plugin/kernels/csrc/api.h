// The library's C interface. kernels/abi.py mirrors these structs, and the binding validates every field.
#pragma once
#include <cstdint>

constexpr int64_t kPanel = 32;     // output columns interleaved in a packed weight
constexpr int64_t kKeyTile = 64;   // tokens interleaved in the key cache
constexpr int64_t kValuePad = 16;  // a cached value is padded to a multiple of this

enum : int64_t { kDynamic8 = 0, kDynamic16 = 1, kStatic8 = 2 };
enum : int64_t { kSilu = 0, kGelu = 1, kGeluTanh = 2, kRelu = 3 };

struct Matrix {
  const void* data;   // the layout of kernels/layout.py, or float32 [in][out] when bits is 32
  const float* bias;  // may be null
  int64_t in, out, bits;
  int64_t group;      // padded inputs under one weight scale
  int64_t block;      // inputs under one activation scale: 16, 32 or 64, and divides group
  int64_t precision;  // of the activations
  double step;        // of kStatic8
};

struct Norm {
  const float* weight;
  const float* bias;  // may be null
  int64_t centered;   // layer norm if set, else RMS norm
  double epsilon, weight_offset;
};

struct Block {
  Norm attention_norm, mlp_norm;
  Matrix qkv[3], output, up[2], down;
  int64_t qkv_count;  // 1: one matrix, holding the queries, key and value of each key head in turn
  int64_t up_count, gated, activation, pre_norm, causal;
  int64_t heads, kv_heads, head_dim;
};

struct Cache {
  void* keys;           // [batch][kv_heads][capacity / kKeyTile][head_dim][kKeyTile]
  void* values;         // [batch][kv_heads][capacity][padded head_dim]
  float* key_scales;    // [batch][kv_heads][capacity]; null for a float32 cache
  float* value_scales;
  const float* steps;   // static key and value steps, [2][kv_heads]; may be null
  int64_t capacity;
};

struct Pass {
  float* hidden;         // [batch][tokens][width], updated in place
  const float* rotary;   // [batch][tokens][head_dim]: cosines, then sines; may be null
  const uint8_t* mask;   // [batch][past + tokens], 0 for padding; may be null
  float* taps[4];        // if set, receive the inputs of qkv, output, up and down
  int64_t batch, tokens, past;
  int64_t only_token;    // unless -1, the last block finishes this token alone, into hidden's first `batch` rows
};

struct Kernels {
  const char* name;
  void (*matmul)(const Matrix&, const float* input, int64_t rows, float* output);
  void (*blocks)(const Block*, const Cache*, int64_t count, const Pass&);
};

#pragma GCC visibility push(default)
extern "C" {
// The instruction sets that this CPU runs, best first; null past the last.
const char* pq_isa_name(int64_t index);
// Both return 0, or 1 if memory or threads ran out.
int pq_matmul(int64_t isa, int64_t threads, const Matrix*, const float* input, int64_t rows, float* output);
int pq_blocks(int64_t isa, int64_t threads, const Block*, const Cache*, int64_t count, const Pass*);
}
#pragma GCC visibility pop

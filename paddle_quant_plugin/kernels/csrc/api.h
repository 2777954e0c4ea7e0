// The library's C interface. kernels/native.py mirrors these structs, and the binding validates every field.
#pragma once
#include <cstdint>

constexpr int64_t kPanel = 32;       // output columns interleaved in a packed weight
constexpr int64_t kKeyTile = 64;     // tokens interleaved in the key cache
constexpr int64_t kValuePad = 16;    // a cached value is padded to a multiple of this
constexpr int64_t kFloatBits = 32;   // Matrix::bits of a weight that is not quantized
constexpr int64_t kEveryToken = -1;  // Pass::only_token of an ordinary pass

// Those of numerics/rotation.py.
constexpr int64_t kRotationWidth = 64;
constexpr uint64_t kRotationSignBits = 0x9E3779B97F4A7C15;

// How a matmul's input is rounded; see activations.h.
enum class Precision : int64_t { kDynamic8, kDynamic16, kStatic8 };

enum class Nonlinearity : int64_t { kSilu, kGelu, kGeluTanh, kRelu };

// The four inputs of a block's matrices and its two residual sums, in their order, as indices of Pass::taps.
enum Tap { kQkvTap, kOutputTap, kAttentionSumTap, kUpTap, kDownTap, kMlpSumTap, kTapCount };

// A linear layer.
struct Matrix {
  const void* data;   // the layout of kernels/layout.py, or float32 [inputs][outputs]
  const float* bias;  // [outputs]; may be null
  int64_t inputs;
  int64_t outputs;
  int64_t bits;   // 4, 5, 6, 8 or kFloatBits
  int64_t group;  // padded inputs under one weight scale
  int64_t block;  // inputs under one activation scale: 16, 32 or 64, and divides group
  Precision precision;
  double static_scale;  // of the activations, with kStatic8
  int64_t rotated;      // the activations are rotated before they are rounded
};

struct Norm {
  const float* weight;  // [width]
  const float* bias;    // [width]; may be null
  int64_t centered;     // layer norm if set, else RMS norm
  double epsilon;
  double weight_offset;  // added to every weight
};

// A transformer block: attention, then an MLP.
struct Block {
  Norm attention_norm;
  Norm mlp_norm;
  Norm query_norm;  // of each head, before the rotary embedding; its weight may be null
  Norm key_norm;    // the same
  Matrix qkv[3];
  Matrix output;
  Matrix up[2];
  Matrix down;
  int64_t qkv_count;       // 3, or 1 for a matrix that holds them all
  int64_t packed_by_head;  // that matrix has each key head's queries, key and value in turn, and not all queries first
  int64_t up_count;
  int64_t gated;  // the outputs of `up` are a gate, then the values that it multiplies
  Nonlinearity activation;
  int64_t pre_norm;  // each norm comes before its sublayer if set, else after the residual sum
  int64_t causal;
  int64_t window;            // unless 0, a causal token sees only so many, itself included
  int64_t interleaved_rope;  // the rotary embedding turns each even element with the next, and not half with half
  int64_t heads;
  int64_t kv_heads;
  int64_t head_dim;
};

// One block's keys and values, as float32 or int8.
struct Cache {
  void* keys;                  // [batch][kv_heads][capacity / kKeyTile][head_dim][kKeyTile]
  void* values;                // [batch][kv_heads][capacity][padded head_dim]
  float* key_scales;           // [batch][kv_heads][capacity]; null for a float32 cache
  float* value_scales;         // the same
  const float* static_scales;  // [2][kv_heads], of keys and then of values; null if each token has its own
  int64_t capacity;            // tokens; a multiple of kKeyTile
};

// What attention's scores gain, as [batch][heads][tokens][tokens]. Its keys are consecutive; strides count floats.
struct ScoreBias {
  const float* data;  // may be null
  int64_t sequence_stride;
  int64_t head_stride;
  int64_t query_stride;
};

// One run of some tokens through the blocks.
//
// With `pasts`, it is one step of sequences that have nothing in common: `tokens` is 1, there is no mask, and each
// has a cache of its own. The caches of pq_blocks are then [blocks][batch], and not [blocks].
//
// With `offsets`, its sequences differ in length, and their rows lie one after the other in `hidden` and in `mask`.
// `tokens` is then the longest length. There is no cache or tap, and no block is causal. `rotary` is
// [tokens][head_dim], by position.
struct Pass {
  float* hidden;           // [batch][tokens][width], updated in place
  const float* rotary;     // [batch][tokens][head_dim]: cosines, then sines; may be null
  const uint8_t* mask;     // [batch][past + tokens], 0 for padding; may be null
  const int64_t* pasts;    // [batch]: each sequence's own `past`; may be null
  const int64_t* offsets;  // [batch + 1]: each sequence's first row, and then the count of rows; may be null
  ScoreBias bias;          // only with `offsets`
  float* taps[kTapCount];  // [batch * tokens][its width]: each receives a copy; may be null
  int64_t last_tap;        // the pass ends once it has reached this tap, unless that is kTapCount
  int64_t starts_at_mlp;   // `hidden` is past the attention already, as a pass that ended at kUpTap left it
  int64_t batch;
  int64_t tokens;
  int64_t past;        // tokens that the cache holds already
  int64_t only_token;  // unless kEveryToken, the last block finishes this token alone, into hidden's first `batch` rows
};

// As in kernels/operands.py.
struct Sampling {
  double temperature;
  int64_t top_k;
  double top_p;
};

struct Draw {
  double uniform;
  int64_t token;
  double log_probability;
};

// What each instruction set provides.
struct Kernels {
  const char* name;
  void (*matmul)(const Matrix& matrix, const float* input, int64_t rows, float* output);
  void (*look_up)(const Matrix& matrix, const int64_t* columns, int64_t count, float* output);
  void (*normalize)(const Norm& norm, const float* input, int64_t rows, int64_t width, float* output);
  void (*sample)(const Sampling& sampling, const float* logits, int64_t rows, int64_t width, Draw* draws);
  void (*blocks)(const Block* blocks, const Cache* caches, int64_t count, const Pass& pass);
};

#if defined(_WIN32)
#define PQ_EXPORT __declspec(dllexport)
#else
#define PQ_EXPORT __attribute__((visibility("default")))
#endif

extern "C" {

// The instruction sets that this CPU runs, best first; null past the last. The index is the `isa` of the calls below.
PQ_EXPORT const char* pq_isa_name(int64_t index);
// The same for those that it would run, had the compiler been able to build them.
PQ_EXPORT const char* pq_left_out_isa_name(int64_t index);

// These return 0, or 1 if memory or threads ran out.
PQ_EXPORT int pq_matmul(int64_t isa, int64_t threads, const Matrix* matrix, const float* input, int64_t rows,
                        float* output);
PQ_EXPORT int pq_look_up(int64_t isa, int64_t threads, const Matrix* matrix, const int64_t* columns, int64_t count,
                         float* output);
PQ_EXPORT int pq_normalize(int64_t isa, int64_t threads, const Norm* norm, const float* input, int64_t rows,
                           int64_t width, float* output);
PQ_EXPORT int pq_sample(int64_t isa, int64_t threads, const Sampling* sampling, const float* logits, int64_t rows,
                        int64_t width, Draw* draws);
PQ_EXPORT int pq_blocks(int64_t isa, int64_t threads, const Block* blocks, const Cache* caches, int64_t count,
                        const Pass* pass);
}

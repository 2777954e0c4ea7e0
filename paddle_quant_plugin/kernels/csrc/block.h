// A transformer block, encoder or decoder, from the parts above.
class BlockRunner {
 public:
  explicit BlockRunner(const Pass& pass) : pass_(pass), rows_(pass.batch * pass.tokens), attention_(pass) {}

  void run(const Block& block, const Cache& cache, bool is_last) {
    const Rows qkv = expand(block, block.attention_norm, block.qkv, block.qkv_count, pass_.taps[0]);
    cache_tokens(block, cache, pass_, qkv);
    const Rows context = rows_of(narrow_, block.output.in);
    attention_.run(block, cache, {qkv.data, qkv.stride}, context);
    if (is_last && pass_.only_token >= 0) keep_one_token(context, block.output);
    contract(block, block.attention_norm, block.output, context, [](int64_t) {}, pass_.taps[1]);

    const Rows inner = expand(block, block.mlp_norm, block.up, block.up_count, pass_.taps[2]);
    contract(block, block.mlp_norm, block.down, inner, [&](int64_t row) { activate(block, inner[row]); }, pass_.taps[3]);
  }

 private:
  // The extra line keeps rows whose width is a power of two out of each other's cache sets.
  Rows rows_of(Buffer<float>& buffer, int64_t width) const {
    const int64_t stride = round_up(width, 16) + 16;
    return {buffer.reserve(rows_ * stride), stride};
  }

  static void tap(float* to, int64_t row, const float* from, int64_t width) {
    if (to) std::memcpy(to + row * width, from, width * sizeof(float));
  }

  void keep_one_token(Rows context, const Matrix& output) {
    rows_ = pass_.batch;
    for (int64_t sequence = 0; sequence < rows_; ++sequence) {
      const int64_t row = sequence * pass_.tokens + pass_.only_token;
      std::memmove(context[sequence], context[row], output.in * sizeof(float));
      std::memmove(pass_.hidden + sequence * output.out, pass_.hidden + row * output.out, output.out * sizeof(float));
    }
  }

  // From the residual stream into a sublayer.
  Rows expand(const Block& block, const Norm& norm, const Matrix* matrices, int64_t count, float* tapped) {
    const int64_t width = matrices[0].in;
    int64_t outputs = 0;
    for (int64_t m = 0; m < count; ++m) outputs += matrices[m].out;
    const Rows hidden{pass_.hidden, width}, input = block.pre_norm ? rows_of(narrow_, width) : hidden;
    const Rows output = rows_of(wide_, outputs);
    const auto prepare = [&](int64_t row) {
      if (block.pre_norm) normalize(norm, hidden[row], width, input[row]);
      tap(tapped, row, input[row], width);
    };
    projector_.run(matrices, count, {input.data, input.stride}, rows_, prepare, {output, false});
    return output;
  }

  // From a sublayer back onto the residual stream.
  template <class Prepare>
  void contract(const Block& block, const Norm& norm, const Matrix& matrix, Rows input, const Prepare& prepare,
                float* tapped) {
    const Rows hidden{pass_.hidden, matrix.out};
    const auto prepare_and_tap = [&](int64_t row) {
      prepare(row);
      tap(tapped, row, input[row], matrix.in);
    };
    projector_.run(&matrix, 1, {input.data, input.stride}, rows_, prepare_and_tap, {hidden, true});
    if (!block.pre_norm) parallel_rows(rows_, [&](int64_t row) { normalize(norm, hidden[row], matrix.out, hidden[row]); });
  }

  const Pass& pass_;
  int64_t rows_;
  Attention attention_;
  Projector projector_;
  Buffer<float> narrow_, wide_;
};

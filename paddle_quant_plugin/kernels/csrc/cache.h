// Finds the heads in a row of queries, keys and values, and writes keys and values to the cache.
struct Heads {
  int64_t group, dim, padded_dim;  // group: query heads that share a key head
  int64_t query_stride, kv_stride, key_start, value_start;

  explicit Heads(const Block& block)
      : group(block.heads / block.kv_heads), dim(block.head_dim), padded_dim(round_up(dim, kValuePad)) {
    const bool interleaved = block.qkv_count == 1;
    query_stride = (interleaved ? group + 2 : group) * dim;
    kv_stride = interleaved ? query_stride : dim;
    key_start = (interleaved ? group : block.heads) * dim;
    value_start = key_start + (interleaved ? 1 : block.kv_heads) * dim;
  }
  int64_t query(int64_t kv_head, int64_t member) const { return kv_head * query_stride + member * dim; }
  int64_t key(int64_t kv_head) const { return key_start + kv_head * kv_stride; }
  int64_t value(int64_t kv_head) const { return value_start + kv_head * kv_stride; }
};

// Returns the step, which is static_step if that is given.
inline float store_int8(const float* head, int64_t dim, const float* static_step, int8_t* to, int64_t stride) {
  Ints peak = {};
  for (int64_t i = 0; i < dim; i += kLanes) peak = larger(peak, (Ints)magnitude(load_some(head + i, dim - i)));
  const int32_t bits = larger(lane_max(peak), 0x03800000);
  const float step = static_step ? *static_step : load<float>(&bits) / 127.f;
  for (int64_t i = 0; i < dim; i += kLanes) {
    const Bytes integers = narrow(nearest(clamp(load_some(head + i, dim - i) / step, 127.f)));
    for (int64_t lane = 0; lane < kLanes && i + lane < dim; ++lane) to[(i + lane) * stride] = integers[lane];
  }
  return step;
}

// Applies the rotary embedding to one key head and its queries in place, and appends the token to the cache.
inline void cache_head(const Block& block, const Cache& cache, const Pass& pass, int64_t row, int64_t h, float* qkv) {
  const Heads heads(block);
  const int64_t sequence = row / pass.tokens, position = pass.past + row % pass.tokens;
  float *key = qkv + heads.key(h), *value = qkv + heads.value(h);
  if (pass.rotary) {
    const float* rotary = pass.rotary + row * heads.dim;
    for (int64_t member = 0; member < heads.group; ++member) rotate(qkv + heads.query(h, member), rotary, heads.dim);
    rotate(key, rotary, heads.dim);
  }
  const int64_t slot = (sequence * block.kv_heads + h) * cache.capacity + position, in_tile = position % kKeyTile;
  const int64_t key_at = (slot - in_tile) * heads.dim + in_tile, value_at = slot * heads.padded_dim;
  if (cache.key_scales) {
    cache.key_scales[slot] = store_int8(key, heads.dim, cache.steps ? cache.steps + h : nullptr,
                                        static_cast<int8_t*>(cache.keys) + key_at, kKeyTile);
    cache.value_scales[slot] = store_int8(value, heads.dim, cache.steps ? cache.steps + block.kv_heads + h : nullptr,
                                          static_cast<int8_t*>(cache.values) + value_at, 1);
  } else {
    for (int64_t i = 0; i < heads.dim; ++i) static_cast<float*>(cache.keys)[key_at + i * kKeyTile] = key[i];
    std::memcpy(static_cast<float*>(cache.values) + value_at, value, heads.dim * sizeof(float));
  }
}

// Neighbouring tokens share the key cache's lines, so a task takes a run of tokens of one head.
inline void cache_tokens(const Block& block, const Cache& cache, const Pass& pass, Rows qkv) {
  const int64_t rows = pass.batch * pass.tokens, runs = divide_up(rows, kKeyTile);
  parallel(runs * block.kv_heads, [&](int64_t task, int64_t) {
    const int64_t first = task % runs * kKeyTile, end = std::min(rows, first + kKeyTile);
    for (int64_t row = first; row < end; ++row) cache_head(block, cache, pass, row, task / runs, qkv[row]);
  });
}

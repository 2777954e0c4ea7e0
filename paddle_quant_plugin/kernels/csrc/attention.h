// Grouped-query attention over the cache, in tiles, with a running softmax.
class Attention {
 public:
  explicit Attention(const Pass& pass)
      : pass_(pass), keys_(pass.past + pass.tokens), mask_stride_(round_up(keys_, kKeyTile)) {
    int32_t* visible = visible_.reserve(pass.batch * mask_stride_);
    for (int64_t b = 0; b < pass.batch; ++b) {
      for (int64_t k = 0; k < mask_stride_; ++k) {
        visible[b * mask_stride_ + k] = k < keys_ && (!pass.mask || pass.mask[b * keys_ + k]) ? -1 : 0;
      }
    }
  }

  void run(const Block& block, const Cache& cache, ConstRows qkv, Rows context) {
    const Heads heads(block);
    const int64_t queries = pass_.tokens * heads.group, tiles = divide_up(queries, kQueries);
    const int64_t units = pass_.batch * block.kv_heads * tiles;
    // One new token gives too few tiles to share, so its keys are split as well.
    const int64_t splits = pass_.tokens == 1 ? divide_up(keys_, kSplitKeys) : 1;
    const int64_t state_size = std::min(queries, kQueries) * (heads.padded_dim + kLanes);
    const int64_t scratch_size = kQueries * (heads.padded_dim + kChunk);
    float* states = states_.reserve((splits > 1 ? units * splits : team::size()) * state_size);
    float* scratch = scratch_.reserve(team::size() * scratch_size);
    const auto tile_of = [&](int64_t unit) {
      const int64_t first = (tiles - 1 - unit % tiles) * kQueries;  // the longest causal tiles go first
      return Tile{unit / tiles / block.kv_heads, unit / tiles % block.kv_heads, first, std::min(kQueries, queries - first)};
    };
    parallel(units * splits, [&](int64_t task, int64_t thread) {
      const Tile tile = tile_of(task / splits);
      const int64_t first_key = task % splits * kSplitKeys;
      const Span keys{first_key, splits > 1 ? std::min(keys_, first_key + kSplitKeys) : keys_};
      float* state = states + (splits > 1 ? task : thread) * state_size;
      if (cache.key_scales) attend<int8_t>(block, cache, qkv, tile, keys, state, scratch + thread * scratch_size);
      else attend<float>(block, cache, qkv, tile, keys, state, scratch + thread * scratch_size);
      if (splits == 1) finish(heads, tile, Rows{state, state_size}, 1, context);
    });
    for (int64_t unit = 0; splits > 1 && unit < units; ++unit) {
      finish(heads, tile_of(unit), Rows{states + unit * splits * state_size, state_size}, splits, context);
    }
  }

 private:
  static constexpr int64_t kQueries = 48, kChunk = 2 * kKeyTile, kSplitKeys = 2 * kChunk;
  static constexpr float kLowest = -3e38f;
  // A query's state is its weighted sum of values, followed by these.
  enum { kPeak, kTotal };

  // Queries are numbered token by token, and within a token by their place in the group.
  struct Tile {
    int64_t sequence, kv_head, first, count;
  };

  template <class T>
  void attend(const Block& block, const Cache& cache, ConstRows qkv, Tile tile, Span keys, float* state_data,
              float* scratch) const {
    const Heads heads(block);
    const Rows states{state_data, heads.padded_dim + kLanes};
    const Rows queries{scratch, heads.padded_dim}, scores{scratch + kQueries * heads.padded_dim, kChunk};
    const float scale = 1.f / __builtin_sqrtf(static_cast<float>(heads.dim));
    const auto key_limit = [&](int64_t q) { return block.causal ? pass_.past + (tile.first + q) / heads.group + 1 : keys_; };
    for (int64_t q = 0; q < tile.count; ++q) {
      const int64_t token = (tile.first + q) / heads.group, member = (tile.first + q) % heads.group;
      const float* query = qkv[tile.sequence * pass_.tokens + token] + heads.query(tile.kv_head, member);
      for (int64_t i = 0; i < heads.dim; ++i) queries[q][i] = query[i] * scale;
      std::memset(states[q], 0, states.stride * sizeof(float));
      states[q][heads.padded_dim + kPeak] = kLowest;
    }
    const int64_t end = std::min(keys.end, key_limit(tile.count - 1));
    for (int64_t start = keys.begin; start < end; start += kChunk) {
      const int64_t count = std::min(kChunk, end - start);
      const int64_t slot = (tile.sequence * block.kv_heads + tile.kv_head) * cache.capacity + start;
      for (int64_t k = 0; k < count; k += kKeyTile) {
        const Strided<const T> key_tile{static_cast<const T*>(cache.keys) + (slot + k) * heads.dim, kKeyTile};
        multiply(ConstRows{queries.data, queries.stride}, key_tile, tile.count, heads.dim,
                 round_up(std::min(kKeyTile, count - k), kLanes), scores.from(0, k), false);
      }
      const int32_t* visible = visible_.data() + tile.sequence * mask_stride_ + start;
      for (int64_t q = 0; q < tile.count; ++q) {
        weigh<T>(scores[q], count, std::min(count, key_limit(q) - start), visible, cache, slot, states[q], heads.padded_dim);
      }
      const Strided<const T> values{static_cast<const T*>(cache.values) + slot * heads.padded_dim, heads.padded_dim};
      multiply(ConstRows{scores.data, kChunk}, values, tile.count, count, heads.padded_dim, states, true);
    }
  }

  // Turns one query's scores into weights for the values, and rescales its state to the new peak.
  template <class T>
  static PQ_INLINE void weigh(float* scores, int64_t count, int64_t limit, const int32_t* visible, const Cache& cache,
                              int64_t slot, float* state, int64_t dim) {
    constexpr bool kScaled = std::is_same_v<T, int8_t>;
    Floats peaks = splat(state[dim + kPeak]), total = {};
    for (int64_t k = 0; k < count; k += kLanes) {
      Floats score = load<Floats>(scores + k);
      if (kScaled) score *= load<Floats>(cache.key_scales + slot + k);
      const Ints seen = load<Ints>(visible + k) & (lane_numbers(Lanes{}) < static_cast<int32_t>(limit - k));
      score = seen != 0 ? score : splat(-__builtin_inff());
      store(scores + k, score);
      peaks = larger(score, peaks);
    }
    const float peak = lane_max(peaks);
    for (int64_t k = 0; k < count; k += kLanes) {
      const Floats weight = exponential(load<Floats>(scores + k) - peak);
      total += weight;
      store(scores + k, kScaled ? weight * load<Floats>(cache.value_scales + slot + k) : weight);
    }
    const Floats decay = exponential(splat(state[dim + kPeak] - peak));
    for (int64_t i = 0; i < dim; i += kLanes) store(state + i, load<Floats>(state + i) * decay);
    state[dim + kPeak] = peak;
    state[dim + kTotal] = state[dim + kTotal] * decay[0] + lane_sum(total);
  }

  // Merges the states of a tile's splits. A query that saw only padding gets zeros.
  void finish(const Heads& heads, Tile tile, Rows splits, int64_t count, Rows context) const {
    const int64_t dim = heads.padded_dim;
    for (int64_t q = 0; q < tile.count; ++q) {
      const Rows states = splits.from(0, q * (dim + kLanes));
      for (int64_t s = 1; s < count; ++s) {
        const float peak = std::max(states[0][dim + kPeak], states[s][dim + kPeak]);
        const Floats kept = exponential(splat(states[0][dim + kPeak] - peak));
        const Floats added = exponential(splat(states[s][dim + kPeak] - peak));
        for (int64_t i = 0; i < dim; i += kLanes) {
          store(states[0] + i, load<Floats>(states[0] + i) * kept + load<Floats>(states[s] + i) * added);
        }
        states[0][dim + kTotal] = states[0][dim + kTotal] * kept[0] + states[s][dim + kTotal] * added[0];
        states[0][dim + kPeak] = peak;
      }
      const float total = states[0][dim + kTotal], factor = total == 0 ? 0 : 1 / total;
      const int64_t token = (tile.first + q) / heads.group, member = (tile.first + q) % heads.group;
      float* to = context[tile.sequence * pass_.tokens + token] + (tile.kv_head * heads.group + member) * heads.dim;
      for (int64_t i = 0; i < heads.dim; ++i) to[i] = states[0][i] * factor;
    }
  }

  const Pass& pass_;
  const int64_t keys_, mask_stride_;
  Buffer<int32_t> visible_;
  Buffer<float> states_, scratch_;
};

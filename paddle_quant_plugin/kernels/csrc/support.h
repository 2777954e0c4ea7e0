// Memory, loops and threads, as the kernels use them.
constexpr int64_t divide_up(int64_t value, int64_t unit) { return (value + unit - 1) / unit; }
constexpr int64_t round_up(int64_t value, int64_t unit) { return divide_up(value, unit) * unit; }

// Aligned scratch memory that only grows. Its contents do not survive growth.
template <class T>
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Buffer&) = delete;
  ~Buffer() { ::operator delete(data_, kAlignment); }

  T* reserve(int64_t count) {
    if (count > count_) {
      T* grown = static_cast<T*>(::operator new(count * sizeof(T), kAlignment));
      ::operator delete(data_, kAlignment);
      data_ = grown, count_ = count;
    }
    return data_;
  }
  T* data() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_ = nullptr;
  int64_t count_ = 0;
};

template <class T>
struct Strided {
  T* data;
  int64_t stride;
  T* operator[](int64_t row) const { return data + row * stride; }
  Strided from(int64_t row, int64_t column) const { return {data + row * stride + column, stride}; }
};
using Rows = Strided<float>;
using ConstRows = Strided<const float>;

// Asks early for Count floats that another core has just written. They may lie past the row.
template <int Count>
PQ_INLINE void prefetch(const float* row, int64_t at) {
  PQ_UNROLL for (int i = 0; i < Count; i += 16) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(row) + 4 * (at + i)));
  }
}

template <class Body>
void run_task(const void* body, int64_t index, int64_t thread) {
  (*static_cast<const Body*>(body))(index, thread);
}

template <class Body>
void parallel(int64_t count, const Body& body) {
  team::run(count, run_task<Body>, &body);
}

template <class Body>
void parallel_rows(int64_t rows, const Body& body) {
  const int64_t share = divide_up(rows, team::size()), per_task = share < 16 ? share : 8;
  parallel(divide_up(rows, per_task), [&](int64_t task, int64_t) {
    const int64_t end = std::min(rows, (task + 1) * per_task);
    for (int64_t row = task * per_task; row < end; ++row) body(row);
  });
}

// Calls body with min(count, Most) as a compile-time constant.
template <int Most, class Body>
PQ_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

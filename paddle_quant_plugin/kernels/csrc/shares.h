// A run of indices that the team shares, so that each thread knows beforehand where it will start.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#include "parallel.h"
#include "support.h"
#include "target.h"
#include "team.h"

PQ_BEGIN_TARGET
namespace {

inline Span share_of(int64_t count, int64_t thread) {
  return {count * thread / team::size(), count * (thread + 1) / team::size()};
}

// Each thread goes through its own share from the front, and then helps with the others' from their backs.
class Shares {
 public:
  // Calls body(span, thread) on pieces that make up 0 to `count`, and done(thread) when a thread finds no more.
  template <class Body, class Done>
  void run(int64_t count, const Body& body, const Done& done) {
    const int64_t threads = team::size();
    Share* shares = memory_.reserve(threads);
    for (int64_t thread = 0; thread < threads; ++thread) {
      new (shares + thread) Share(share_of(count, thread));
    }
    parallel(threads, [&](int64_t, int64_t thread) {
      for (int64_t step = 0; step < threads; ++step) {
        Share& share = shares[(thread + step) % threads];
        const bool is_own = step == 0;
        for (Span piece = share.claim(is_own); piece.size() > 0; piece = share.claim(is_own)) {
          body(piece, thread);
        }
      }
      done(thread);
    });
  }

 private:
  class alignas(kCacheLineBytes) Share {
   public:
    explicit Share(Span span) : left_(packed(span)) {}

    // A third of what is left, so that the last pieces are small. Empty when nothing is left.
    Span claim(bool from_front) {
      uint64_t seen = left_.load(std::memory_order_relaxed);
      while (true) {
        const Span left{static_cast<int64_t>(seen >> 32), static_cast<int64_t>(seen & UINT32_MAX)};
        if (left.size() == 0) return left;
        const int64_t size = divide_up(left.size(), 3);
        const int64_t cut = from_front ? left.begin + size : left.end - size;
        const Span front{left.begin, cut};
        const Span back{cut, left.end};
        if (left_.compare_exchange_weak(seen, packed(from_front ? back : front), std::memory_order_relaxed)) {
          return from_front ? front : back;
        }
      }
    }

   private:
    static uint64_t packed(Span span) { return static_cast<uint64_t>(span.begin) << 32 | span.end; }

    std::atomic<uint64_t> left_;
  };

  Buffer<Share> memory_;
};

}  // namespace
PQ_END_TARGET

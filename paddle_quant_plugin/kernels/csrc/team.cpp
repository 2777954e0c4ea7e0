#include "team.h"

#if !defined(_WIN32)
#include <pthread.h>
#endif

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

namespace team {
namespace {

// Long enough to bridge the Python code between two tokens, since a wake-up costs more than a small matmul.
constexpr auto kSpinTime = std::chrono::microseconds(1500);

constexpr unsigned kSpinsPerYield = 1024;
constexpr size_t kCacheLineBytes = 64;

// What a thread has yet to fetch. Addresses are integers, because the memory may have been freed since.
struct ReadAhead {
  uintptr_t next = 0;  // in the first stream
  uintptr_t end = 0;
  int64_t streams = 0;
  int64_t stride = 0;
};
thread_local ReadAhead ahead;

// Fetches a few lines into the second-level cache, if any are left.
bool fetch_ahead() {
  constexpr int kLines = 8;
  ReadAhead left = ahead;
  if (left.next >= left.end) return false;
  for (int64_t line = 0; line + left.streams <= kLines; line += left.streams, left.next += kCacheLineBytes) {
    for (int64_t stream = 0; stream < left.streams; ++stream) {
      __builtin_prefetch(reinterpret_cast<const void*>(left.next + stream * left.stride), /*rw=*/0, /*locality=*/2);
    }
  }
  ahead.next = left.next;
  return true;
}

// One turn of a busy wait. Returns true when it gave the core away, which it does now and then in case the machine is
// oversubscribed.
bool relax(unsigned& spins) {
  if (fetch_ahead()) return false;
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
  ++spins;
  if (spins % kSpinsPerYield != 0) return false;
  std::this_thread::yield();
  return true;
}

class Team {
 public:
  int64_t size() const { return static_cast<int64_t>(workers_.size()) + 1; }

  void resize(int64_t threads) {
    if (threads < size()) dismiss();
    while (size() < threads) {
      workers_.emplace_back([this, thread = size()] { serve(thread); });
    }
  }

  void run(int64_t count, Task task, const void* context) {
    task_ = task;
    context_ = context;
    count_ = count;
    unfinished_.store(count, std::memory_order_relaxed);
    unclaimed_.store(count);  // publishes the job
    if (sleepers_.load() > 0) wake();
    work(0);
    unsigned spins = 0;
    while (unfinished_.load(std::memory_order_acquire) > 0) {
      relax(spins);
    }
  }

 private:
  // Claims and runs tasks until none is left.
  // The job's fields are read only under a claimed task, so a late worker never sees a stale job.
  void work(int64_t thread) {
    int64_t left = unclaimed_.load();
    while (left > 0) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      task_(context_, count_ - left, thread);
      unfinished_.fetch_sub(1, std::memory_order_release);
      left = unclaimed_.load();
    }
  }

  bool wanted() const { return unclaimed_.load() > 0 || leaving_.load(); }

  // A worker's whole life.
  void serve(int64_t thread) {
    while (!leaving_.load()) {
      work(thread);
      spin_then_sleep();
    }
  }

  void spin_then_sleep() {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    unsigned spins = 0;
    while (!wanted()) {
      const bool yielded = relax(spins);
      if (yielded && std::chrono::steady_clock::now() > deadline) return sleep();
    }
  }

  void sleep() {
    std::unique_lock<std::mutex> lock(mutex_);
    ++sleepers_;
    if (!wanted()) alarm_.wait(lock);
    --sleepers_;
  }

  void wake() {
    std::lock_guard<std::mutex> lock(mutex_);
    alarm_.notify_all();
  }

  void dismiss() {
    leaving_ = true;
    wake();
    for (std::thread& worker : workers_) {
      worker.join();
    }
    workers_.clear();
    leaving_ = false;
  }

  // Each counter has a cache line of its own, since different threads write them.
  alignas(kCacheLineBytes) std::atomic<int64_t> unclaimed_{0};
  Task task_ = nullptr;
  const void* context_ = nullptr;
  int64_t count_ = 0;
  alignas(kCacheLineBytes) std::atomic<int64_t> unfinished_{0};
  alignas(kCacheLineBytes) std::atomic<int> sleepers_{0};
  std::atomic<bool> leaving_{false};
  std::mutex mutex_;
  std::condition_variable alarm_;
  std::vector<std::thread> workers_;
};

std::mutex turn;          // held by the caller that has the team
Team* current = nullptr;  // never destroyed: its threads may outlive static destructors

#if !defined(_WIN32)
void before_fork() { turn.lock(); }
void after_fork_in_parent() { turn.unlock(); }

// A forked child has none of the parent's workers, so it abandons that team and starts its own.
void after_fork_in_child() {
  current = nullptr;
  turn.unlock();
}

[[maybe_unused]] const int fork_handlers = pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
#endif

}  // namespace

Lease::Lease(int64_t threads) {
  std::unique_lock<std::mutex> lock(turn);
  if (!current) current = new Team;
  current->resize(threads);
  lock.release();  // stays locked until the lease ends
}

Lease::~Lease() { turn.unlock(); }

int64_t size() { return current->size(); }

void run(int64_t count, Task task, const void* context) {
  if (count == 1) return task(context, 0, 0);
  current->run(count, task, context);
}

void read_ahead(const void* memory, int64_t bytes, int64_t streams, int64_t stride) {
  const auto address = reinterpret_cast<uintptr_t>(memory);
  ahead = {address, address + bytes, streams, stride};
}

}  // namespace team

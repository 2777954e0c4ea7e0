// One persistent team of threads for the whole process.
#pragma once
#include <cstdint>

namespace team {

// Holds the team for one library call; concurrent callers take turns.
struct Lease {
  explicit Lease(int64_t threads);
  ~Lease();
  Lease(const Lease&) = delete;
};

using Task = void (*)(const void* context, int64_t index, int64_t thread);

// The threads of the current lease, the caller among them.
int64_t size();

// Runs tasks 0 to count - 1 and waits for them. The caller works too, as thread 0. Tasks must not throw.
void run(int64_t count, Task task, const void* context);

// The calling thread will read this memory in its next task. It fetches it into its cache whenever it has to wait.
// There are `streams` runs of `bytes` bytes, which start `stride` bytes apart.
void read_ahead(const void* memory, int64_t bytes, int64_t streams, int64_t stride);

}  // namespace team

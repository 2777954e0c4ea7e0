// Picks the instruction sets at run time, and keeps C++ exceptions away from the caller.
#include "api.h"

#include <exception>
#include <vector>

#include "team.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels generic_kernels;
extern const Kernels avx2_kernels;
extern const Kernels avx_vnni_kernels;
extern const Kernels avx512_kernels;
extern const Kernels avx512_vnni_kernels;
extern const Kernels neon_kernels;

namespace {

#if defined(__x86_64__) && !defined(PQ_EMULATE)
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

bool has_avx512_vnni() { return has_avx512() && __builtin_cpu_supports("avx512vnni"); }

// Not every compiler's __builtin_cpu_supports knows this one.
bool has_avx_vnni() {
  constexpr unsigned kFeatureLeaf = 7;
  constexpr unsigned kSubleaf = 1;
  constexpr unsigned kAvxVnniBit = 1 << 4;
  unsigned eax, ebx, ecx, edx;
  return has_avx2() && __get_cpuid_count(kFeatureLeaf, kSubleaf, &eax, &ebx, &ecx, &edx) && (eax & kAvxVnniBit);
}
#endif

// The kernels that this CPU runs, best first.
std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(PQ_EMULATE)
  found = {&avx512_vnni_kernels, &avx512_kernels, &avx_vnni_kernels, &avx2_kernels};
#elif defined(__x86_64__)
  if (has_avx512_vnni()) found.push_back(&avx512_vnni_kernels);
  if (has_avx512()) found.push_back(&avx512_kernels);
  if (has_avx_vnni()) found.push_back(&avx_vnni_kernels);
  if (has_avx2()) found.push_back(&avx2_kernels);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&neon_kernels);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&neon_kernels);
#endif
  found.push_back(&generic_kernels);
  return found;
}

const std::vector<const Kernels*>& available() {
  static const std::vector<const Kernels*> found = detect();
  return found;
}

// Holds the team of threads for one call, and turns an exception into a status.
template <class Call>
int guarded(int64_t isa, int64_t threads, Call call) {
  try {
    team::Lease lease(threads);
    call(*available().at(isa));
    return 0;
  } catch (const std::exception&) {
    return 1;
  }
}

}  // namespace

const char* pq_isa_name(int64_t index) {
  return static_cast<size_t>(index) < available().size() ? available()[index]->name : nullptr;
}

int pq_matmul(int64_t isa, int64_t threads, const Matrix* matrix, const float* input, int64_t rows, float* output) {
  return guarded(isa, threads, [&](const Kernels& kernels) { kernels.matmul(*matrix, input, rows, output); });
}

int pq_look_up(int64_t isa, int64_t threads, const Matrix* matrix, const int64_t* columns, int64_t count,
               float* output) {
  return guarded(isa, threads, [&](const Kernels& kernels) { kernels.look_up(*matrix, columns, count, output); });
}

int pq_normalize(int64_t isa, int64_t threads, const Norm* norm, const float* input, int64_t rows, int64_t width,
                 float* output) {
  return guarded(isa, threads, [&](const Kernels& kernels) { kernels.normalize(*norm, input, rows, width, output); });
}

int pq_sample(int64_t isa, int64_t threads, const Sampling* sampling, const float* logits, int64_t rows, int64_t width,
              Draw* draws) {
  return guarded(isa, threads, [&](const Kernels& kernels) { kernels.sample(*sampling, logits, rows, width, draws); });
}

int pq_blocks(int64_t isa, int64_t threads, const Block* blocks, const Cache* caches, int64_t count, const Pass* pass) {
  return guarded(isa, threads, [&](const Kernels& kernels) { kernels.blocks(blocks, caches, count, *pass); });
}

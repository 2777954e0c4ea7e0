// Lets the tests reach a library built for another CPU. Built for this CPU, it is a library with the usual interface
// that sends each call, with the memory that it points to, to a child process. Built with -DSERVER and the real
// sources, it is that child, which an emulator runs.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "api.h"

namespace {

FILE *from_peer = stdin, *to_peer = stdout;
struct Region {
  void* data;
  size_t size;
};
std::vector<Region> regions, written;

void receive(void* data, size_t size) {
  if (fread(data, 1, size, from_peer) != size) _exit(feof(from_peer) && from_peer == stdin ? 0 : 70);
}

// Both sides walk a call's arguments alike: the client sends what the server receives.
template <class T>
void pass_on(T*& pointer, size_t bytes, bool is_written = false) {
  if (!pointer) return;
#ifdef SERVER
  void* copy = malloc(bytes);
  receive(copy, bytes);
  regions.push_back({copy, bytes});
  pointer = static_cast<T*>(copy);
#else
  fwrite(pointer, 1, bytes, to_peer);
#endif
  if (is_written) written.push_back({const_cast<void*>(static_cast<const void*>(pointer)), bytes});
}

void walk(Matrix& m) {
  const size_t panels = (m.out + kPanel - 1) / kPanel;
  pass_on(m.data, 4 * (m.bits == 32 ? m.in * m.out : panels * ((m.in + m.group - 1) / m.group) * (1 + m.group * m.bits / 32) * kPanel));
  pass_on(m.bias, 4 * m.out);
}

// A matmul if `rows` is set, and otherwise a pass through one block.
struct Call {
  int64_t isa, threads, rows;
  Matrix matrix;
  const float* input;
  float* output;
  Block block;
  Cache cache;
  Pass pass;
};

void walk(Call& call) {
  if (call.rows) {
    walk(call.matrix);
    pass_on(call.input, 4 * call.rows * call.matrix.in);
    return pass_on(call.output, 4 * call.rows * call.matrix.out, true);
  }
  Block& b = call.block;
  for (Matrix* m : {b.qkv, b.qkv + 1, b.qkv + 2, &b.output, b.up, b.up + 1, &b.down}) {
    if (m->data) walk(*m);
  }
  for (Norm* norm : {&b.attention_norm, &b.mlp_norm}) pass_on(norm->weight, 4 * b.down.out), pass_on(norm->bias, 4 * b.down.out);
  Cache& c = call.cache;
  Pass& p = call.pass;
  const size_t slots = p.batch * b.kv_heads * c.capacity, item = c.key_scales ? 1 : 4, rows = p.batch * p.tokens;
  pass_on(c.keys, item * slots * b.head_dim, true);
  pass_on(c.values, item * slots * ((b.head_dim + kValuePad - 1) / kValuePad * kValuePad), true);
  pass_on(c.key_scales, 4 * slots, true), pass_on(c.value_scales, 4 * slots, true), pass_on(c.steps, 8 * b.kv_heads);
  pass_on(p.hidden, 4 * rows * b.down.out, true), pass_on(p.rotary, 4 * rows * b.head_dim);
  pass_on(p.mask, p.batch * (p.past + p.tokens));
  const int64_t widths[] = {b.down.out, b.output.in, b.down.out, b.down.in};
  for (int i = 0; i < 4; ++i) pass_on(p.taps[i], 4 * rows * widths[i], true);
}

}  // namespace

#ifdef SERVER
int main() {
  printf("%-31s\n", pq_isa_name(0));
  for (Call call; fflush(stdout), receive(&call, sizeof call), true; regions.clear(), written.clear()) {
    walk(call);
    if (call.rows ? pq_matmul(0, call.threads, &call.matrix, call.input, call.rows, call.output)
                  : pq_blocks(0, call.threads, &call.block, &call.cache, 1, &call.pass)) {
      return 1;
    }
    for (Region region : written) fwrite(region.data, 1, region.size, stdout);
    for (Region region : regions) free(region.data);
  }
}
#else
static int relay(Call call) {
  fwrite(&call, sizeof call, 1, to_peer);
  written.clear();
  walk(call);
  fflush(to_peer);
  for (Region region : written) receive(region.data, region.size);
  return 0;
}

// Starts the command in RELAY_SERVER, and offers its best instruction set alone.
const char* pq_isa_name(int64_t index) {
  static char name[32];
  int requests[2];
  if (index > 0 || pipe(requests)) return nullptr;
  to_peer = fdopen(requests[1], "w");
  const std::string pipes = " <&" + std::to_string(requests[0]) + " " + std::to_string(requests[1]) + ">&-";
  from_peer = popen(("exec bash -c '" + std::string("exec ") + getenv("RELAY_SERVER") + pipes + "'").c_str(), "r");
  receive(name, sizeof name);
  name[strcspn(name, " ")] = 0;
  return name;
}

int pq_matmul(int64_t isa, int64_t threads, const Matrix* matrix, const float* input, int64_t rows, float* output) {
  return relay({isa, threads, rows, *matrix, input, output, {}, {}, {}});
}

int pq_blocks(int64_t isa, int64_t threads, const Block* block, const Cache* cache, int64_t count, const Pass* pass) {
  return count != 1 || relay({isa, threads, 0, {}, nullptr, nullptr, *block, *cache, *pass});
}
#endif

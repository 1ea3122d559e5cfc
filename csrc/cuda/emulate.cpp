#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "steps.h"

namespace equidyn {
namespace {

struct Host {
  std::mt19937_64 random;

  std::vector<int64_t> in_order(int64_t count) const {
    std::vector<int64_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    return order;
  }

  template <class Thread>
  void run(const Thread& thread, int64_t count) {
    auto order = in_order(count);
    std::shuffle(order.begin(), order.end(), random);
    for (int64_t index : order) thread(index);
  }

  size_t sort_bytes(int64_t, int) const { return 0; }

  void sort(SortBuffers& buffers, int64_t count, int bits, void*, size_t) const {
    const auto key = [&](int64_t i) { return buffers.keys[0][i] & ((Key(1) << bits) - 1); };
    auto order = in_order(count);
    std::stable_sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return key(a) < key(b); });
    for (int64_t i = 0; i < count; ++i)
      buffers.keys[1][i] = buffers.keys[0][order[i]], buffers.samples[1][i] = buffers.samples[0][order[i]];
    buffers.current = 1;
  }
};

}  // namespace

size_t scratch_to_emulate(const Problem& problem, const Chunk& chunk) {
  return run_steps(problem, chunk, 0, Host{});
}

void emulate(const Problem& problem, const Chunk& chunk, uintptr_t scratch, uint64_t seed) {
  run_steps(problem, chunk, scratch, Host{std::mt19937_64(seed)});
}

}  // namespace equidyn

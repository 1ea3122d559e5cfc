#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

#include "threads.h"

namespace equidyn {

void emulate(Step step, const Problem& problem, const Chunk& chunk, uint64_t seed) {
  run_step(step, problem, [&](auto thread) {
    using Thread = decltype(thread);
    std::vector<int64_t> order(Thread::count(problem, chunk));
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), std::mt19937_64(seed));
    for (int64_t index : order) Thread::run(problem, chunk, index);
  });
}

}  // namespace equidyn

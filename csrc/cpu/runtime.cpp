#include "runtime.h"

#include <new>
#include <system_error>
#include <thread>

namespace equidyn {

namespace baseline {
void solve(const Problem&, int);
}
namespace avx2 {
void solve(const Problem&, int);
}
namespace avx512 {
void solve(const Problem&, int);
}

namespace {

struct InstructionSet {
  const char* name;
  void (*solve)(const Problem&, int);
};

const std::vector<InstructionSet>& available() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#ifdef EQUIDYN_X86
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
      found.push_back({"avx512", avx512::solve});
    if (has_avx2) found.push_back({"avx2", avx2::solve});
#endif
    found.push_back({"baseline", baseline::solve});
    return found;
  }();
  return sets;
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available()) names.push_back(set.name);
  return names;
}

void solve_on_cpu(const Problem& problem, int threads, size_t instruction_set) {
  available().at(instruction_set).solve(problem, threads);
}

#ifdef _OPENMP
const char* threading() { return "OpenMP"; }

// torch has loaded its OpenMP runtime by now, so these are torch's own threads and do not compete with them.
void run_parallel(int count, void (*call)(const void*, int), const void* function) {
  if (count == 1) return call(function, 0);
#pragma omp parallel for num_threads(count) schedule(static, 1)
  for (int i = 0; i < count; ++i) call(function, i);
}
#else
const char* threading() { return "std::thread"; }

void run_parallel(int count, void (*call)(const void*, int), const void* function) {
  std::vector<std::thread> others;
  others.reserve(count);
  for (int i = 1; i < count; ++i) {
    try {
      others.emplace_back(call, function, i);
    } catch (const std::system_error&) {
      call(function, i);  // The system has no thread to spare; the result is the same.
    }
  }
  call(function, 0);
  for (std::thread& thread : others) thread.join();
}
#endif

void* allocate(size_t bytes) { return ::operator new(bytes, std::align_val_t(64)); }
void release(void* memory) { ::operator delete(memory, std::align_val_t(64)); }

}  // namespace equidyn

#include "runtime.h"

#include <exception>
#include <new>
#include <system_error>
#include <thread>

#include "../storage.h"

#ifdef EQUIDYN_X86
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace equidyn {

namespace baseline {
void solve(const Problem&, int);
void transform(const TileTransform&, int);
}
namespace avx2 {
void solve(const Problem&, int);
void transform(const TileTransform&, int);
}
namespace avx512 {
void solve(const Problem&, int);
void transform(const TileTransform&, int);
}

namespace {

struct InstructionSet {
  const char* name;
  void (*solve)(const Problem&, int);
  void (*transform)(const TileTransform&, int);
};

const std::vector<InstructionSet>& available() {
  static const auto sets = [] {
    std::vector<InstructionSet> found;
#ifdef EQUIDYN_X86
    unsigned unused, features = 0;  // Older Clang has no name for F16C.
    __get_cpuid(1, &unused, &unused, &features, &unused);
    const bool has_avx2 =
        __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && features & bit_F16C;
    if (has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"))
      found.push_back({"avx512", avx512::solve, avx512::transform});
    if (has_avx2) found.push_back({"avx2", avx2::solve, avx2::transform});
#endif
    found.push_back({"baseline", baseline::solve, baseline::transform});
    return found;
  }();
  return sets;
}

constexpr uintptr_t huge_page = 2 << 20;

// Faulting in a large new array 4 KiB at a time takes longer than sampling into it. NumPy does the same.
bool prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t begin = (uintptr_t(memory) + huge_page - 1) / huge_page * huge_page;
  const uintptr_t end = (uintptr_t(memory) + bytes) / huge_page * huge_page;
  return memory && bytes >= 2 * huge_page &&
         madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE) == 0;
#else
  return false;
#endif
}

// Threads that share an image would reach each new page together, and all wait while it is cleared.
void prepare_result(void* memory, size_t bytes, int sharing_threads) {
  if (!prefer_huge_pages(memory, bytes) || sharing_threads == 1) return;
  parallel(sharing_threads, [&](int thread) {
    const size_t pages = bytes / huge_page;
    for (size_t i = pages * thread / sharing_threads; i < pages * (thread + 1) / sharing_threads; ++i)
      static_cast<char*>(memory)[i * huge_page] = 0;
  });
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available()) names.push_back(set.name);
  return names;
}

void solve_on_cpu(const Problem& problem, int threads, size_t instruction_set) {
  const int sharing = problem.batch < threads ? threads : 1;
  const auto prepare = [&](void* data, Storage storage, int64_t per_image) {
    prepare_result(data, problem.batch * per_image * element_bytes(problem, storage), sharing);
  };
  const int64_t coordinates = problem.offset_groups * problem.kernel_taps * problem.sampling.dims;
  prepare(problem.output.data, problem.output.storage, problem.out_channels * problem.points);
  prepare(problem.grad_input, problem.grad_input_storage, problem.channels * problem.voxels);
  prepare(problem.grad_coordinates.data, problem.grad_coordinates.storage, coordinates * problem.points);
  available().at(instruction_set).solve(problem, threads);
}

void transform_on_cpu(const TileTransform& problem, int threads, size_t instruction_set) {
  available().at(instruction_set).transform(problem, threads);
}

#ifdef _OPENMP
const char* threading() { return "OpenMP"; }

// torch has loaded its OpenMP runtime by now, so these are torch's own threads and do not compete with them.
template <class F>
static void on_threads(int count, const F& f) {
#pragma omp parallel for num_threads(count) schedule(static, 1)
  for (int i = 0; i < count; ++i) f(i);
}
#else
const char* threading() { return "std::thread"; }

template <class F>
static void on_threads(int count, const F& f) {
  std::vector<std::thread> others;
  others.reserve(count);
  for (int i = 1; i < count; ++i) {
    try {
      others.emplace_back(f, i);
    } catch (const std::system_error&) {
      f(i);  // The system has no thread to spare; the result is the same.
    }
  }
  f(0);
  for (std::thread& thread : others) thread.join();
}
#endif

void run_parallel(int count, void (*call)(const void*, int), const void* function) {
  if (count == 1) return call(function, 0);
  std::vector<std::exception_ptr> errors(count);
  on_threads(count, [&](int i) {
    try {
      call(function, i);
    } catch (...) {
      errors[i] = std::current_exception();
    }
  });
  for (const std::exception_ptr& error : errors)
    if (error) std::rethrow_exception(error);
}

void* allocate(size_t bytes) {
  void* memory = ::operator new(bytes, std::align_val_t(64));
  prefer_huge_pages(memory, bytes);
  return memory;
}

void release(void* memory) { ::operator delete(memory, std::align_val_t(64)); }

}  // namespace equidyn

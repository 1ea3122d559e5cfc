// What the CPU kernels need from the machine: threads, scratch memory and a choice of instruction set.
#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include "../problem.h"

namespace equidyn {

// The instruction sets that are built and that this processor has, widest first.
std::vector<std::string> instruction_sets();
const char* threading();

// Every size in the problem must be positive.
void solve_on_cpu(const Problem& problem, int threads, size_t instruction_set);

// Square tiles of side 4 or 6, with contiguous channels. The strides count elements.
struct Tiles {
  void* data;
  int64_t side, row, column, y, x;
};

// See winograd.cpp. `matrix` is contiguous, and at least one of its sides is 6.
struct TileTransform {
  bool is_double;
  int64_t rows, columns, channels;
  const void* matrix;
  Tiles source, result;
};

void transform_on_cpu(const TileTransform& problem, int threads, size_t instruction_set);

void run_parallel(int count, void (*call)(const void*, int), const void* function);

// Calls f(0), ..., f(count - 1), at the same time if it can, and waits for all. Rethrows what one throws.
template <class F>
void parallel(int count, const F& f) {
  run_parallel(count, [](const void* function, int i) { (*static_cast<const F*>(function))(i); }, &f);
}

void* allocate(size_t bytes);
void release(void* memory);

// Uninitialised memory on a cache line's boundary; null when empty.
template <class T>
struct Buffer {
  T* data;

  explicit Buffer(size_t count) : data(count ? static_cast<T*>(allocate(count * sizeof(T))) : nullptr) {}
  Buffer(Buffer&& other) noexcept : data(std::exchange(other.data, nullptr)) {}
  Buffer& operator=(Buffer&& other) noexcept { return std::swap(data, other.data), *this; }
  ~Buffer() { release(data); }
};

}  // namespace equidyn

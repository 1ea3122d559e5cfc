#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "sort.h"
#include "steps.h"

namespace equidyn {

constexpr int block_size = 128;

template <class Thread>
__global__ void __launch_bounds__(block_size)
    kernel(const __grid_constant__ Thread thread, int64_t first, int64_t end) {
  const int64_t index = first + int64_t(blockIdx.x) * block_size + threadIdx.x;
  if (index < end) thread(index);
}

namespace {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(
      std::string("equidyn.ops: CUDA failed while ") + doing + ": " + cudaGetErrorString(status) +
      ". If the driver or the GPU does not suit this build (see `equidyn info`), reinstall with a "
      "matching nvcc in CUDACXX and the GPU's architecture in CUDAARCHS.");
}

// Makes a device the current one for as long as it lives, and leaves the thread alone if it already is.
//
// From CUDA 12, selecting a device creates a context on it, so going back to a GPU that the process does not
// use would take memory there. torch has just allocated the results on this thread, and it goes back only to
// a device that has a context. So if another device is current here, that one has a context.
class OnDevice {
 public:
  explicit OnDevice(int device) : device(device) {
    check(cudaGetDevice(&before), "finding the device");
    if (before != device) check(cudaSetDevice(device), "selecting the device");
  }
  ~OnDevice() {
    if (before != device) cudaSetDevice(before);
  }

 private:
  int device, before;
};

struct Stream {
  cudaStream_t stream;

  template <class Thread>
  void run(const Thread& thread, int64_t count) const {
    constexpr int64_t most = int64_t(block_size) << 24;
    for (int64_t first = 0; first < count; first += most) {
      const unsigned blocks = unsigned(divided_up(std::min(count - first, most), block_size));
      kernel<<<blocks, block_size, 0, stream>>>(thread, first, count);
      check(cudaGetLastError(), "launching a kernel");
    }
  }

  size_t sort_bytes(int64_t count, int bits) const {
    SortBuffers none{};
    size_t bytes = 0;
    check(sort_pairs(nullptr, bytes, none.keys, none.samples, none.current, int(count), bits, stream),
          "sizing a sort");
    return bytes;
  }

  void sort(SortBuffers& buffers, int64_t count, int bits, void* memory, size_t bytes) const {
    check(sort_pairs(memory, bytes, buffers.keys, buffers.samples, buffers.current, int(count), bits, stream),
          "sorting");
  }
};

}  // namespace

size_t scratch_to_launch(const Problem& problem, const Chunk& chunk, int device) {
  const OnDevice guard(device);
  return run_steps(problem, chunk, 0, Stream{});
}

void launch(const Problem& problem, const Chunk& chunk, uintptr_t scratch, int device, uintptr_t stream) {
  const OnDevice guard(device);
  run_steps(problem, chunk, scratch, Stream{reinterpret_cast<cudaStream_t>(stream)});
}

}  // namespace equidyn

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "threads.h"

namespace equidyn {

constexpr int block_size = 128;
constexpr int64_t most_blocks = 1 << 20;

template <class Thread>
__global__ void __launch_bounds__(block_size)
    kernel(const Problem problem, const Chunk chunk, int64_t count) {
  const int64_t stride = int64_t(gridDim.x) * block_size;
  for (int64_t index = int64_t(blockIdx.x) * block_size + threadIdx.x; index < count; index += stride)
    Thread::run(problem, chunk, index);
}

static void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(
      std::string("equidyn.ops: CUDA failed while ") + doing + ": " + cudaGetErrorString(status) +
      ". If the driver or the GPU does not suit this build (see `equidyn info`), reinstall with a "
      "matching nvcc in CUDACXX and the GPU's architecture in CUDAARCHS.");
}

struct Launcher {
  const Problem& problem;
  const Chunk& chunk;
  cudaStream_t stream;

  template <class Thread>
  void operator()(Thread) const {
    const int64_t count = Thread::count(problem, chunk);
    const unsigned blocks = unsigned(std::min((count + block_size - 1) / block_size, most_blocks));
    kernel<Thread><<<blocks, block_size, 0, stream>>>(problem, chunk, count);
    check(cudaGetLastError(), "launching a kernel");
  }
};

void launch(Step step, const Problem& problem, const Chunk& chunk, int device, uintptr_t stream) {
  check(cudaSetDevice(device), "selecting the device");
  run_step(step, problem, Launcher{problem, chunk, reinterpret_cast<cudaStream_t>(stream)});
}

}  // namespace equidyn

// Apart from our own kernels, because it counts digits with integer atomics, and ours may have none at all.
#include <cub/device/device_radix_sort.cuh>

#include "sort.h"

namespace equidyn {

cudaError_t sort_pairs(void* memory, size_t& bytes, uint64_t* const keys[2], uint32_t* const values[2],
                       int& current, int count, int bits, cudaStream_t stream) {
  cub::DoubleBuffer<uint64_t> both_keys(keys[0], keys[1]);
  cub::DoubleBuffer<uint32_t> both_values(values[0], values[1]);
  const cudaError_t status =
      cub::DeviceRadixSort::SortPairs(memory, bytes, both_keys, both_values, count, 0, bits, stream);
  current = both_keys.selector;
  return status;
}

}  // namespace equidyn

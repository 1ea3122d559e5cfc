#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace equidyn {

// CUB's stable radix sort by the keys' lowest `bits`, from the first halves. `current` says which halves hold
// the result. With `memory` null, it only sets `bytes`.
cudaError_t sort_pairs(void* memory, size_t& bytes, uint64_t* const keys[2], uint32_t* const values[2],
                       int& current, int count, int bits, cudaStream_t stream);

}  // namespace equidyn

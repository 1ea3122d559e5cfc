// What one call of a kernel computes. Plain data, shared by the host and the device.
//
// Both operations are described by a scalar form. With S(input; point) the interpolated value times the
// point's mask,
//
//   sampler:      F = <cotangent, D^k S[direction_1, ..., direction_k]>
//   convolution:  F = <cotangent, weight * D^k S[direction_1, ..., direction_k] + bias>
//
// where D differentiates by the point (its coordinates and its mask). A call returns any subset of the
// partial derivatives of F. The one by the cotangent at k = 0 is the forward pass, the others at k = 0 are
// the backward pass, and every derivative of those is again a sum of such calls.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define EQUIDYN_INLINE __host__ __device__ __forceinline__
#else
#define EQUIDYN_INLINE inline __attribute__((always_inline))
#endif

namespace equidyn {

enum class Padding : int { zeros, border, reflection, periodic };

// How a tensor's elements are stored: see storage.h. `working` is the type that the problem is computed in,
// double or float. Only a problem in float has the other two, in any mix.
enum class Storage : int { working, half, bfloat16 };

// How a coordinate becomes a set of weighted pixels. Axes are in memory order: (y, x) or (z, y, x).
struct Sampling {
  int dims;
  int width;  // pixels read along each axis: 1 (nearest), 2 (linear) or 4 (cubic)
  Padding padding;
  bool normalised;  // coordinates span [-1, 1]; otherwise they count pixels
  bool align_corners;
  double cubic_a;
  int size[3];
};

// A tensor of shape (order, batch, row, point), with strides in elements. Null when absent or not wanted.
struct Rows {
  void* data;
  int64_t order, batch, row, point;
  Storage storage;

  EQUIDYN_INLINE int64_t offset(int64_t n, int64_t r, int64_t p, int64_t i = 0) const {
    return i * order + n * batch + r * row + p * point;
  }

  // T must be the type of the elements.
  template <class T>
  EQUIDYN_INLINE T* at(int64_t n, int64_t r, int64_t p, int64_t i = 0) const {
    return static_cast<T*>(data) + offset(n, r, p, i);
  }
};

struct Image {
  void* data;
  int64_t batch, channel, step[3];
  Storage storage;
};

// Where a convolution's taps lie before their offsets. A sampler has one tap, at the origin.
struct Window {
  int kernel[3], stride[3], padding[3], dilation[3];
  int64_t output[3];
};

struct Problem {
  bool is_double;
  Sampling sampling;
  Window window;
  int order;  // k, the number of directions
  int64_t batch, channels, points, voxels;
  int64_t out_channels, kernel_taps, weight_groups, offset_groups;

  // Coordinates have one row per (offset group, kernel tap, axis), masks one per (offset group, kernel tap).
  Image input;
  Rows cotangent, coordinates, mask, directions, mask_directions;
  void *weight, *bias;  // contiguous
  Storage weight_storage, bias_storage;

  Rows output, grad_coordinates, grad_mask;
  void *grad_input, *grad_weight, *grad_bias;  // contiguous
  Storage grad_input_storage, grad_weight_storage, grad_bias_storage;
};

}  // namespace equidyn

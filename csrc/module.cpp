// The extension module equidyn._C. It knows nothing of torch: tensors arrive as addresses and strides, which
// equidyn.ops has checked. Nothing else may call it.
#include <nanobind/nanobind.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "cpu/runtime.h"
#include "cuda/chunk.h"

namespace nb = nanobind;
using namespace equidyn;

namespace {

using Axes = std::vector<int64_t>;
using RowsFields = std::array<int64_t, 6>;
using DenseFields = std::array<int64_t, 2>;

void* address(int64_t value) { return reinterpret_cast<void*>(value); }

Rows rows(const RowsFields& f) { return {address(f[0]), f[1], f[2], f[3], f[4], Storage(f[5])}; }

template <class T>
void copy_axes(T (&to)[3], const Axes& from) {
  for (size_t axis = 0; axis < 3; ++axis) to[axis] = axis < from.size() ? T(from[axis]) : 1;
}

void def_rows(nb::class_<Problem>& type, const char* name, Rows Problem::* member) {
  type.def(name, [member](Problem& p, const RowsFields& f) { p.*member = rows(f); });
}

void def_dense(nb::class_<Problem>& type, const char* name, void* Problem::* data,
               Storage Problem::* storage) {
  type.def(name,
           [=](Problem& p, const DenseFields& f) { p.*data = address(f[0]), p.*storage = Storage(f[1]); });
}

void bind_problem(nb::module_& module) {
  nb::class_<Problem> type(module, "Problem");
  type.def("__init__", [](Problem* p, bool is_double, int64_t data, int storage, const Axes& shape,
                          const Axes& strides, int64_t points, int order) {
    new (p) Problem{};
    const Axes size(shape.begin() + 2, shape.end());
    p->is_double = is_double, p->points = points, p->order = order;
    p->batch = shape[0], p->channels = p->out_channels = shape[1];
    p->kernel_taps = p->weight_groups = p->offset_groups = p->voxels = 1;
    for (int64_t length : size) p->voxels *= length;
    p->sampling.dims = int(size.size());
    copy_axes(p->sampling.size, size);
    p->input = {address(data), strides[0], strides[1], {}, Storage(storage)};
    copy_axes(p->input.step, Axes(strides.begin() + 2, strides.end()));
  });
  type.def("set_sampling", [](Problem& p, int width, int padding, bool align_corners, double cubic_a) {
    Sampling& s = p.sampling;
    s.normalised = true, s.width = width, s.padding = Padding(padding);
    s.align_corners = align_corners, s.cubic_a = cubic_a;
  });
  type.def("set_window", [](Problem& p, const Axes& weight_shape, const Axes& stride, const Axes& padding,
                            const Axes& dilation, const Axes& output, int64_t offset_groups) {
    p.sampling.normalised = false, p.sampling.width = 2, p.sampling.padding = Padding::zeros;
    p.out_channels = weight_shape[0], p.weight_groups = p.channels / weight_shape[1];
    p.offset_groups = offset_groups;
    Window& w = p.window;
    copy_axes(w.kernel, Axes(weight_shape.begin() + 2, weight_shape.end()));
    copy_axes(w.stride, stride), copy_axes(w.padding, padding), copy_axes(w.dilation, dilation);
    copy_axes(w.output, output);
    p.kernel_taps = int64_t(w.kernel[0]) * w.kernel[1] * w.kernel[2];
  });
  def_rows(type, "set_cotangent", &Problem::cotangent);
  def_rows(type, "set_coordinates", &Problem::coordinates);
  def_rows(type, "set_mask", &Problem::mask);
  def_rows(type, "set_directions", &Problem::directions);
  def_rows(type, "set_mask_directions", &Problem::mask_directions);
  def_rows(type, "set_output", &Problem::output);
  def_rows(type, "set_grad_coordinates", &Problem::grad_coordinates);
  def_rows(type, "set_grad_mask", &Problem::grad_mask);
  def_dense(type, "set_weight", &Problem::weight, &Problem::weight_storage);
  def_dense(type, "set_bias", &Problem::bias, &Problem::bias_storage);
  def_dense(type, "set_grad_input", &Problem::grad_input, &Problem::grad_input_storage);
  def_dense(type, "set_grad_weight", &Problem::grad_weight, &Problem::grad_weight_storage);
  def_dense(type, "set_grad_bias", &Problem::grad_bias, &Problem::grad_bias_storage);
}

using TilesFields = std::array<int64_t, 6>;

void transform_tiles(bool is_double, const std::array<int64_t, 3>& shape, int64_t matrix,
                     const TilesFields& source, const TilesFields& result, int threads, size_t instruction_set) {
  const auto tiles = [](const TilesFields& f) { return Tiles{address(f[0]), f[1], f[2], f[3], f[4], f[5]}; };
  transform_on_cpu({is_double, shape[0], shape[1], shape[2], address(matrix), tiles(source), tiles(result)},
                   threads, instruction_set);
}

void bind_cuda(nb::module_& module) {
  nb::class_<Chunk>(module, "Chunk")
      .def("__init__",
           [](Chunk* c, int64_t first_image, int64_t images, int64_t first_point, int64_t points) {
             new (c) Chunk{};
             c->first_image = first_image, c->images = images, c->first_point = first_point,
             c->points = points;
           })
      .def("set_samples", [](Chunk& c, const RowsFields& f) { c.samples = rows(f); })
      .def("set_cotangent", [](Chunk& c, const RowsFields& f) { c.cotangent = rows(f); })
      .def("set_sums", [](Chunk& c, int64_t sums) { c.sums = address(sums); });
  module.def("scratch_to_emulate", scratch_to_emulate);
  module.def("emulate", emulate, nb::call_guard<nb::gil_scoped_release>());
#ifdef EQUIDYN_CUDA
  module.def("scratch_to_launch", scratch_to_launch);
  module.def("launch", launch, nb::call_guard<nb::gil_scoped_release>());
  module.attr("cuda") = EQUIDYN_CUDA;
#else
  module.attr("cuda") = nb::none();
#endif
}

}  // namespace

NB_MODULE(_C, module) {
  bind_problem(module);
  bind_cuda(module);
  module.def("instruction_sets", instruction_sets);
  module.def("threading", threading);
  module.def("transform_tiles", transform_tiles, nb::call_guard<nb::gil_scoped_release>());
  module.def("solve_on_cpu", solve_on_cpu, nb::call_guard<nb::gil_scoped_release>());
}

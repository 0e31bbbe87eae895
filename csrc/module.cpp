// Python bindings. Tensors arrive as addresses: dflash2.ops.native checks them and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <tuple>

#include "program.h"

namespace nb = nanobind;
using namespace dflash2;

namespace {

using Address = uintptr_t;
using In = const float*;
using Out = float*;

// The type in which Python passes a field of a kernel's arguments.
template <class Field>
using Passed = std::conditional_t<std::is_pointer_v<Field>, Address, Field>;

template <class... Fields, class Args>
void bind(nb::class_<Program>& program, const char* name, Kernel<Args> Kernels::*kernel) {
  program.def(name, [kernel](Program& self, Index rows_each, Passed<Fields>... fields) {
    self.add(self.kernels.*kernel, rows_each, Args{(Fields)fields...});
  });
}

using ProductFields = std::tuple<Matrix, Address, Address, Address>;

Product product(const ProductFields& fields) {
  const auto& [matrix, bias, residual, out] = fields;
  return {matrix, In(bias), In(residual), Out(out)};
}

void add_swiglu(Program& self, Index rows_each, Address x, const ProductFields& gate, const ProductFields& up) {
  self.add(self.kernels.swiglu, rows_each, SwiGlu{In(x), product(gate), product(up)});
}

void add_linear(Program& self, Index rows_each, Address x, const std::vector<ProductFields>& products) {
  if (products.size() > Linear::kMostProducts) throw nb::value_error("too many products in one call");
  Linear args{In(x), {}, 0};
  for (const ProductFields& fields : products) args.products[args.count++] = product(fields);
  self.add(self.kernels.linear, rows_each, args);
}

// The segments of the current pass, at an address that recorded programs can keep.
struct Plan {
  using SegmentFields = std::tuple<Address, Index, Index, Index, std::optional<std::vector<Index>>>;

  void set(std::vector<SegmentFields> given) {
    fields = std::move(given);
    segments.clear();
    Index first_row = 0;
    for (const auto& [cache, capacity, length, rows, parents] : fields) {
      segments.push_back({Out(cache), capacity, length, first_row, rows, parents ? parents->data() : nullptr});
      first_row += rows;
    }
    batch = {segments.data(), Index(segments.size())};
  }

  std::vector<SegmentFields> fields;
  std::vector<Segment> segments;
  Batch batch{};
};

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // a model that is still loaded when Python exits is no leak
  module.def("available", available_kernels, nb::rv_policy::reference);
  nb::class_<Kernels>(module, "Kernels").def_ro("name", &Kernels::name).def_ro("panel_width", &Kernels::panel_width);

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", [](Matrix* self, Address panels, int storage, Index outputs, Index inputs) {
        new (self) Matrix{reinterpret_cast<const void*>(panels), Storage(storage), outputs, inputs};
      });

  nb::class_<DeltaSizes>(module, "DeltaSizes").def(nb::init<Index, Index, Index, Index, Index, Index>());

  nb::class_<Plan>(module, "Plan").def(nb::init<>()).def("set", &Plan::set).def_prop_ro("address", [](Plan& self) {
    return Address(&self.batch);
  });

  nb::class_<Program> program(module, "Program");
  program.def(nb::init<const Kernels&>())
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>())
      .def("linear", add_linear)
      .def("swiglu", add_swiglu);
  bind<In, ByteGroup*, Index>(program, "quantise", &Kernels::quantise);
  bind<Matrix, const int64_t*, Out>(program, "take_rows", &Kernels::take_rows);
  bind<In, In, Out, Index, float>(program, "rms_norm", &Kernels::rms_norm);
  bind<const int64_t*, In, Out, Index, float>(program, "rotation", &Kernels::rotation);
  bind<In, In, Out, Index, Index, Index>(program, "rotate", &Kernels::rotate);
  bind<In, In, In, In, Out, Index, Index, Index, Index>(program, "convolve", &Kernels::convolve);
  bind<In, Out, int64_t*, Index, Index>(program, "top_k", &Kernels::top_k);
  bind<In, const int64_t*, const int64_t*, const uint16_t*, const uint16_t*, Out, Index, Index, Index>(
      program, "pair_scores", &Kernels::pair_scores);
  bind<const Batch*, In, In, Index, Index, Index>(program, "store", &Kernels::store);
  bind<Out, const int64_t*, Index, Index, Index, Index>(program, "keep", &Kernels::keep);
  bind<const Batch*, In, Out, Index, Index, Index, Index, Index, bool>(program, "attend", &Kernels::attend);
  bind<In, In, Out, Index, bool>(program, "gate", &Kernels::gate);
  bind<const Batch*, Out const*, In, In, In, In, In, In, Out, Index, DeltaSizes>(program, "recur", &Kernels::recur);
  bind<Out, Out, const int64_t*, DeltaSizes>(program, "advance", &Kernels::advance);
}

// Python bindings. Tensors arrive as addresses: dflash2.backends.cpu checks them and keeps them alive.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cstring>
#include <optional>
#include <tuple>

#include "program.h"

namespace nb = nanobind;
using namespace dflash2;
using namespace nb::literals;

namespace {

using Address = uintptr_t;
using In = const float*;
using Out = float*;
using Raw = const uint8_t*;

// The type in which Python passes a field of a kernel's arguments.
template <class Field>
using Passed = std::conditional_t<std::is_pointer_v<Field>, Address, Field>;

template <class... Fields, class Args>
void bind(nb::class_<Program>& program, const char* name, Kernel<Args> Kernels::* kernel) {
  program.def(name, [kernel](Program& self, Index rows_each, Passed<Fields>... fields) {
    self.add(self.kernels.*kernel, rows_each, Args{(Fields)fields...});
  });
}

using MatmulFields = std::tuple<Matrix, Address, Address, Address, Address>;

Matmul to_matmul(const MatmulFields& fields) {
  const auto& [matrix, x, bias, residual, out] = fields;
  return {matrix, In(x), In(bias), In(residual), Out(out)};
}

void add_swiglu(Program& self, Index rows_each, const MatmulFields& gate, const MatmulFields& up, int activation) {
  self.add(self.kernels.swiglu, rows_each, SwiGlu{to_matmul(gate), to_matmul(up), activation});
}

void add_linear(Program& self, Index rows_each, const std::vector<MatmulFields>& matmuls) {
  if (matmuls.size() > Linear::kMaxMatmuls) throw nb::value_error("too many matmuls in one call");
  Linear args{};
  for (const MatmulFields& fields : matmuls) args.matmuls[args.count++] = to_matmul(fields);
  self.add(self.kernels.linear, rows_each, args);
}

void add_expert_matmul(Program& self, Index rows_each, const Routes& routes, const std::vector<MatmulFields>& matmuls,
                       int activation) {
  if (matmuls.empty() || matmuls.size() > 2) throw nb::value_error("an expert has one matmul, or a gate and an up");
  ExpertMatmul args{routes, {}, 0, activation};
  for (const MatmulFields& fields : matmuls) args.matmuls[args.count++] = to_matmul(fields);
  self.add(self.kernels.expert_matmul, rows_each, args);
}

void init_routes(Routes* self, Index experts, Index k, Address choices, Address places, Address groups, Address count) {
  new (self) Routes{experts, k, (int64_t*)choices, (int64_t*)places, (ExpertRows*)groups, (int64_t*)count};
}

const Format& find_format(const Kernels& kernels, const char* name) {
  for (Index i = 0; i < kernels.format_count; ++i)
    if (std::strcmp(kernels.formats[i].name, name) == 0) return kernels.formats[i];
  throw nb::key_error(name);
}

void init_matrix(Matrix* self, const Format& format, Index outputs, Index inputs, Index block_size, int scale_type,
                 bool zero_points, bool exact) {
  new (self) Matrix{&format, nullptr, outputs, inputs, block_size, ScaleType(scale_type), zero_points, exact};
}

// The segments of the current pass, at an address that recorded programs can keep.
struct Plan {
  using SegmentFields = std::tuple<Address, Address, Index, Index, std::optional<std::vector<Index>>>;

  void set(std::vector<SegmentFields> given, Index threads) {
    fields = std::move(given);
    segments.clear();
    Index first_row = 0;
    for (const auto& [cache, scores, start, rows, parents] : fields) {
      segments.push_back({In(cache), Out(scores), start, first_row, rows, parents ? parents->data() : nullptr});
      first_row += rows;
    }
    batch = {segments.data(), Index(segments.size()), threads};
  }

  std::vector<SegmentFields> fields;
  std::vector<Segment> segments;
  Batch batch{};
};

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // a model that is still loaded when Python exits is no leak
  module.def("available", available_kernels, nb::rv_policy::reference);
  nb::class_<Kernels>(module, "Kernels")
      .def_ro("name", &Kernels::name)
      .def_ro("panel_width", &Kernels::panel_width)
      .def("format", find_format, nb::rv_policy::reference);

  nb::class_<Format>(module, "Format");

  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", init_matrix, "format"_a, "outputs"_a, "inputs"_a, "block_size"_a = 0, "scale_type"_a = 0,
           "zero_points"_a = false, "exact"_a = false)
      .def_prop_ro("panel_bytes", [](const Matrix& self) { return self.format->panel_bytes(self); })
      .def_prop_ro("activation_type",
                   [](const Matrix& self) { return self.exact ? 0 : Address(self.format->quantise_row); })
      .def_prop_ro("activation_bytes", [](const Matrix& self) { return activation_bytes(self); })
      .def("set_panels", [](Matrix& self, Address panels) { self.panels = reinterpret_cast<uint8_t*>(panels); });

  nb::class_<Routes>(module, "Routes").def("__init__", init_routes);
  nb::class_<BitField>(module, "BitField").def(nb::init<Index, Index, int, Index>());
  nb::class_<Packing>(module, "Packing").def(nb::init<Index, BitField, BitField>());
  nb::class_<KVShape>(module, "KVShape").def(nb::init<Index, Index, bool>());
  nb::class_<DeltaSizes>(module, "DeltaSizes").def(nb::init<Index, Index, Index, Index, Index, Index, bool>());

  nb::class_<Plan>(module, "Plan").def(nb::init<>()).def("set", &Plan::set).def_prop_ro("address", [](Plan& self) {
    return Address(&self.batch);
  });

  nb::class_<Program> program(module, "Program");
  program.def(nb::init<const Kernels&>())
      .def("run", &Program::run, nb::call_guard<nb::gil_scoped_release>())
      .def("time_items", &Program::time_items)
      .def("linear", add_linear)
      .def("swiglu", add_swiglu)
      .def("expert_matmul", add_expert_matmul);
  bind<In, In, In, int64_t*, Out, Index, Index, bool, bool>(program, "route", &Kernels::route);
  bind<Routes>(program, "sort_choices", &Kernels::sort_choices);
  bind<Routes, Raw, uint8_t*, Index>(program, "dispatch", &Kernels::dispatch);
  bind<Routes, In, In, In, Out, Index>(program, "combine", &Kernels::combine);
  bind<Matrix, In, void*>(program, "quantise", &Kernels::quantise);
  bind<In, const int64_t*, Out, Index>(program, "gather", &Kernels::gather);
  bind<Matrix>(program, "touch", &Kernels::touch);
  bind<Matrix, Index, Raw, Raw, Raw, Raw, Raw, Packing>(program, "repack", &Kernels::repack);
  bind<Matrix, const int64_t*, Out>(program, "take_rows", &Kernels::take_rows);
  bind<In, In, Out, Index, float, In, Index>(program, "rms_norm", &Kernels::rms_norm);
  bind<In, Out, Index, float, float>(program, "soft_cap", &Kernels::soft_cap);
  bind<const int64_t*, In, Out, Index, float>(program, "rotation", &Kernels::rotation);
  bind<In, In, Out, Index, Index, Index>(program, "rotate", &Kernels::rotate);
  bind<In, In, In, In, Out, Index, Index, Index, Index>(program, "convolve", &Kernels::convolve);
  bind<In, Out, int64_t*, Index, Index>(program, "top_k", &Kernels::top_k);
  bind<In, const int64_t*, const int64_t*, const uint16_t*, const uint16_t*, Out, Index, Index, Index>(
      program, "pair_scores", &Kernels::pair_scores);
  bind<const Batch*, In, In, Index, KVShape>(program, "store", &Kernels::store);
  bind<const void*, const int64_t*, Index, Index, KVShape>(program, "keep", &Kernels::keep);
  bind<const Batch*, In, Out, Index, KVShape, Index, Index, bool, int, In>(program, "attend", &Kernels::attend);
  bind<In, In, Out, Index, Index, int, bool>(program, "gate", &Kernels::gate);
  bind<const Batch*, Out const*, In, In, In, In, In, In, Out, Index, DeltaSizes, In, In>(program, "recur",
                                                                                         &Kernels::recur);
  bind<Out, Out, const int64_t*, DeltaSizes>(program, "advance", &Kernels::advance);
  bind<Raw, Out>(program, "probe", &Kernels::probe);
  module.attr("PROBE_SIZE") = Probe::kSize;
}

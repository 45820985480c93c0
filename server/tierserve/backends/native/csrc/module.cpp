// The Python bindings. _kernels.pyi gives their types.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <stdexcept>

#include "program.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace tierserve;

namespace {

template <class T, int dimensions = 1>
using Array = nb::ndarray<const T, nb::ndim<dimensions>, nb::c_contig, nb::device::cpu>;
using Ints = Array<int32_t>;
using Weights = Array<float, 2>;

IntSpan span(const Ints& array) { return {array.data(), int(array.size())}; }

std::vector<float> copy(const Array<float>& array) { return {array.data(), array.data() + array.size()}; }

void forward(Program& program, Ints tiers, Ints starts, Ints angle_starts, Ints lengths, Array<int32_t, 3> pages,
             Ints tokens, Ints output_rows, Ints output_tiers) {
  if (pages.shape(0) < tiers.size()) throw std::invalid_argument("Bad batch: a run has no pages.");
  nb::gil_scoped_release released;
  program.forward({span(tiers), span(starts), span(angle_starts), span(lengths), span(tokens), span(output_rows),
                   span(output_tiers), pages.data(), int(pages.shape(1)), int(pages.shape(2))});
}

void sample(Program& program, Array<float, 2> logits, int ids, Array<float> temperature, Ints top_k, Array<float> top_p,
            Array<float> min_p, Array<uint64_t> keys, nb::ndarray<int64_t, nb::ndim<1>, nb::c_contig> sampled) {
  for (size_t size : {temperature.size(), top_k.size(), top_p.size(), min_p.size(), keys.size(), sampled.size()})
    if (size != logits.shape(0)) throw std::invalid_argument("There must be one draw for each row of logits.");
  if (ids < 1 || size_t(ids) > logits.shape(1)) throw std::invalid_argument("There are fewer logits than ids.");
  std::vector<Draw> draws;
  for (size_t row = 0; row < logits.shape(0); row++)
    draws.push_back({temperature(row), top_p(row), min_p(row), top_k(row), keys(row)});
  nb::gil_scoped_release released;
  program.sample(logits.data(), logits.shape(1), ids, draws, sampled.data());
}

}  // namespace

NB_MODULE(_kernels, module) {
  nb::set_leak_warnings(false);  // a server may exit with its back end alive
  constexpr auto borrowed = nb::rv_policy::reference_internal;

  module.def("instruction_sets", instruction_sets);
  module.def("trim_heap", trim_heap);
  nb::enum_<DType>(module, "DType")
      .value("float32", DType::float32)
      .value("bfloat16", DType::bfloat16)
      .value("int8", DType::int8)
      .value("int4", DType::int4);
  nb::enum_<Epilogue>(module, "Epilogue")
      .value("store", Epilogue::store)
      .value("add", Epilogue::add)
      .value("swiglu", Epilogue::swiglu)
      .value("geglu", Epilogue::geglu);

  nb::class_<Buffer>(module, "Buffer");
  nb::class_<Norm>(module, "Norm");
  nb::class_<Product>(module, "Product");
  nb::class_<Span>(module, "Span").def(nb::init<int, int, int>());
  nb::class_<Block>(module, "Block").def(nb::init<int, int, int, int, int, float>());
  nb::class_<Limits>(module, "Limits")
      .def(nb::init<int, int, int, int, int>(), "vocabulary"_a, "pages"_a, "rows"_a, "outputs"_a, "angles"_a);
  nb::class_<Heads>(module, "Heads")
      .def(nb::init<int, int, bool, bool, float, std::vector<int>>(), "size"_a, "queries"_a, "gated"_a, "centred"_a,
           "epsilon"_a, "of_tier"_a);

  nb::class_<Workspace>(module, "Workspace")
      .def(nb::init<int, size_t>(), "threads"_a, "kv_bytes"_a)
      .def("claim_memory", &Workspace::claim_memory)
      .def(
          "kv", [](Workspace& self) { return nb::ndarray<nb::numpy, uint8_t>(self.kv(), {self.kv_bytes()}); },
          borrowed);

  nb::class_<Program>(module, "Program")
      .def(
          "__init__",
          [](Program* self, const std::string& instruction_set, DType dtype, Workspace& workspace, const Limits& limits,
             const std::vector<int>& widths, const Heads& heads) {
            new (self) Program(choose_kernels(instruction_set, dtype), workspace, limits, widths, heads);
          },
          nb::keep_alive<1, 4>())
      .def("buffer", &Program::buffer)
      .def(
          "norm",
          [](Program& self, const std::vector<std::vector<Span>>& spans,
             const std::vector<Array<float>>& gains) -> const Norm& {
            std::vector<std::vector<float>> copies;
            for (const Array<float>& gain : gains) copies.push_back(copy(gain));
            return self.norm(spans, copies);
          },
          borrowed)
      .def("rotary_table",
           [](Program& self, Weights values) {
             return self.rotary_table(values.data(), int(values.shape(0)), int(values.shape(1)));
           })
      .def("embed", &Program::embed)
      .def("add_norm", &Program::add_norm)
      .def("linear", &Program::linear, "blocks"_a, "dtype"_a, "epilogue"_a, "norm"_a.none(), "x"_a, "y"_a, borrowed)
      .def("readout", &Program::readout, borrowed)
      .def("attend",
           [](Program& self, size_t first_tile, Buffer records, Buffer y, Buffer angles, int window, float scale,
              Array<float> query_gain, Array<float> key_gain) {
             self.attend(first_tile, records, y, angles, window, scale, copy(query_gain), copy(key_gain));
           })
      .def("load_embedding",
           [](Program& self, int first, Weights values) {
             self.load_embedding(first, values.data(), int(values.shape(0)), int(values.shape(1)));
           })
      .def("load_block",
           [](Program& self, const Product& product, int block, int first, Weights values) {
             self.load_block(product, block, first, values.data(), int(values.shape(0)), int(values.shape(1)));
           })
      .def("load_bias", [](Program& self, Product& product, int block,
                           Array<float> values) { self.load_bias(product, block, copy(values)); })
      .def("load_input_factors", [](Program& self, Product& product, int tier,
                                    Array<float> values) { self.load_input_factors(product, tier, copy(values)); })
      .def("claim_memory", &Program::claim_memory)
      .def("forward", forward)
      .def("sample", sample)
      .def(
          "logits",
          [](Program& self) {
            const Limits& limits = self.limits();
            return nb::ndarray<nb::numpy, float>(self.logits(), {size_t(limits.outputs), size_t(limits.vocabulary)});
          },
          borrowed);
}

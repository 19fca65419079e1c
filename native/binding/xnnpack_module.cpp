// nibblelm._xnnpack. It is a module of its own so that other back ends never load XNNPACK.
// Its types are declared in nibblelm/_xnnpack.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/call_operator.h"
#include "operators/stock_operators.h"
#include "operators/xnnpack_program.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nibble {
namespace {

void forward(XnnpackProgram& program, std::vector<int64_t> tokens, int64_t start,
             nb::ndarray<float, nb::ndim<1>, nb::c_contig, nb::device::cpu> logits) {
  const nb::gil_scoped_release unlocked;
  program.forward(std::move(tokens), start, logits.data(), logits.size());
}

nb::object call_stock_operator(const std::string& name, const nb::tuple& arguments, int threads,
                               const std::string& kernels) {
  Executor executor(1, kernels);
  const SharedPool pool(threads);
  const SharedPool::Turn turn(pool);
  return call_operator({std::begin(kStockOperators), std::end(kStockOperators)}, name, arguments,
                       executor);
}

}  // namespace
}  // namespace nibble

NB_MODULE(_xnnpack, module) {
  using namespace nibble;
  nb::module_::import_("nibblelm._native");  // which silences ExecuTorch's log for both

  nb::class_<XnnpackProgram>(module, "XnnpackProgram")
      .def(nb::init<const std::filesystem::path&, int, std::string_view>(), "path"_a, "threads"_a,
           "kernels"_a)
      .def_prop_ro("kernels", [](const XnnpackProgram& self) { return self.tiles().name; })
      .def_prop_ro("threads", &XnnpackProgram::threads)
      .def_prop_ro("vocab_size", &XnnpackProgram::vocab_size)
      .def("time_operators", &XnnpackProgram::time_operators, "on"_a)
      .def("forward", forward, "tokens"_a, "start"_a, "logits"_a.noconvert());

  module.def("call_operator", call_stock_operator, "name"_a, "arguments"_a, "threads"_a,
             "kernels"_a);
}

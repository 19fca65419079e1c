// nibblelm._native. Its types are declared in nibblelm/_native.pyi.
#include <executorch/runtime/platform/platform.h>
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "binding/call_operator.h"
#include "binding/rounding_binding.h"
#include "binding/sampler_binding.h"
#include "binding/system_binding.h"
#include "binding/tokenizer_binding.h"
#include "kernels/cache.h"
#include "operators/fused_program.h"
#include "operators/reader.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nibble {
namespace {

template <class T, int Rank>
using Buffer = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;
using Ints = std::vector<int32_t>;

// Failures reach Python as exceptions, so only the line before an abort is worth printing.
void log_only_fatal(et_timestamp_t, et_pal_log_level_t level, const char*, const char*, size_t,
                    const char* message, size_t) {
  if (level == kFatal) std::fprintf(stderr, "ExecuTorch: %s\n", message);
}

// As an OSError, whose number tells a lack of memory or threads from a fault in the file.
void raise_system_errors(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    const nb::tuple arguments = nb::make_tuple(error.code().value(), error.code().message());
    PyErr_SetObject(PyExc_OSError, arguments.ptr());
  }
}

CacheBuffer buffer_of(const Buffer<uint8_t, 3>& cache) {
  const auto size = [&](int axis) {
    if (cache.shape(axis) > INT32_MAX) throw std::runtime_error("the cache is too large");
    return static_cast<int32_t>(cache.shape(axis));
  };
  return {cache.data(), size(0), size(1), size(2)};
}

// `tables` and `caches` have an entry for each cache group.
void step(FusedProgram& program, Ints tokens, Ints positions, Ints sequences, Ints logit_rows,
          std::vector<Table> tables, const std::vector<Buffer<uint8_t, 3>>& caches,
          Buffer<float, 2> logits) {
  if (static_cast<int64_t>(logits.shape(0)) != program.max_tokens() ||
      static_cast<int64_t>(logits.shape(1)) != program.vocab_size()) {
    throw std::runtime_error("the buffer for the logits has the wrong shape");
  }
  std::vector<CacheGroup> further;
  for (size_t group = 1; group < tables.size(); ++group) {
    further.push_back({std::move(tables[group]), buffer_of(caches.at(group))});
  }
  const CacheBuffer cache = buffer_of(caches.at(0));
  const nb::gil_scoped_release unlocked;
  program.step({std::move(tokens), std::move(positions), std::move(sequences),
                std::move(tables.at(0)), std::move(logit_rows)},
               cache, logits.data(), further);
}

nb::object call_fused_operator(const std::string& name, const nb::tuple& arguments, int threads,
                               const std::string& kernels) {
  Executor executor(Reader::in_range("threads", threads, 1, 1024), kernels);
  return call_operator({std::begin(kOperators), std::end(kOperators)}, "nibblelm::" + name + ".out",
                       arguments, executor);
}

int64_t layer_bytes(int kv_heads, int head_dim, bool int8) {
  return cache_layer_bytes(kv_heads, head_dim, int8 ? CacheType::kInt8 : CacheType::kFp16);
}

std::vector<std::string> supported_kernels() {
  std::vector<std::string> names;
  for (const Tiles* tiles : supported_tiles()) names.push_back(tiles->name);
  return names;
}

}  // namespace
}  // namespace nibble

NB_MODULE(_native, module) {
  using namespace nibble;
  executorch::runtime::register_pal(executorch::runtime::PalImpl::create(log_only_fatal, __FILE__));
  nb::set_leak_warnings(false);  // a model may well outlive the interpreter
  nb::register_exception_translator(raise_system_errors);

  nb::class_<FusedProgram>(module, "FusedProgram")
      .def(nb::init<const std::filesystem::path&, int, std::string_view>(), "path"_a, "threads"_a,
           "kernels"_a)
      .def_prop_ro("kernels", [](const FusedProgram& self) { return self.executor().tiles.name; })
      .def_prop_ro("max_tokens", &FusedProgram::max_tokens)
      .def_prop_ro("vocab_size", &FusedProgram::vocab_size)
      .def_prop_ro("was_cut_short", &FusedProgram::was_cut_short)
      .def("time_operators", &FusedProgram::time_operators, "on"_a)
      .def("step", step, "tokens"_a, "positions"_a, "sequences"_a, "logit_rows"_a, "tables"_a,
           "caches"_a.noconvert(), "logits"_a.noconvert());

  bind_sampler(module);
  bind_system(module);
  bind_rounding(module);
  bind_tokenizer(module);

  module.attr("PAGE_TOKENS") = kPageTokens;
  module.def("cache_layer_bytes", layer_bytes, "kv_heads"_a, "head_dim"_a, "int8"_a = false);
  module.def("supported_kernels", supported_kernels);
  module.def("call_operator", call_fused_operator, "name"_a, "arguments"_a, "threads"_a,
             "kernels"_a);
}

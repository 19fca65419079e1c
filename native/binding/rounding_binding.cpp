#include "binding/rounding_binding.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "operators/reader.h"
#include "rounding/column_rounding.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace nibble {
namespace {

template <class T, int Rank = 2>
using Array = nb::ndarray<T, nb::ndim<Rank>, nb::c_contig, nb::device::cpu>;

void round(Array<const float> weights, Array<const float> feedback, Array<const float, 1> pivots,
           int lowest, int highest, int group_size, std::vector<float> allowed, Array<int8_t> codes,
           Array<float> scales, int threads, std::string_view kernels) {
  const size_t rows = weights.shape(0), columns = weights.shape(1);
  const auto is = [](const auto& array, size_t height, size_t width) {
    return array.shape(0) == height && array.shape(1) == width;
  };
  require(group_size > 0 && group_size % kBlockColumns == 0 && columns % group_size == 0,
          "group_size", "is not a number of blocks that divides the row");
  require(is(feedback, columns, columns) && pivots.size() == columns && is(codes, rows, columns) &&
              is(scales, rows, columns / group_size),
          "an array", "does not match the weights");
  require(!allowed.empty() && allowed.back() > 0 && std::is_sorted(allowed.begin(), allowed.end()),
          "allowed", "does not rise to a positive scale");

  Executor executor(Reader::in_range("threads", threads, 1, 1024), kernels);
  const nb::gil_scoped_release unlocked;
  round_columns(executor,
                {static_cast<int>(rows), static_cast<int>(columns), weights.data(), feedback.data(),
                 pivots.data(), codes.data(), scales.data()},
                {lowest, highest, group_size, std::move(allowed)});
}

}  // namespace

void bind_rounding(nb::module_& module) {
  module.def("round_columns", round, "weights"_a, "feedback"_a, "pivots"_a, "lowest"_a, "highest"_a,
             "group_size"_a, "allowed"_a, "codes"_a.noconvert(), "scales"_a.noconvert(),
             "threads"_a, "kernels"_a);
}

}  // namespace nibble

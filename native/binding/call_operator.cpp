#include "binding/call_operator.h"

#include <nanobind/ndarray.h>

#include "operators/operators.h"
#include "operators/reader.h"

namespace nb = nanobind;

namespace nibble {
namespace {

class PythonArguments final : public Arguments {
 public:
  explicit PythonArguments(const nb::tuple& values) : values_(values) {}

  std::optional<TensorView> tensor(int index) const override {
    if (values_[index].is_none()) return std::nullopt;
    const auto array = get<nb::ndarray<nb::c_contig, nb::device::cpu>>(index);
    require(array.ndim() <= TensorView::kMaxRank, "a tensor", "has too many dimensions");
    const Dtype dtype = array.dtype() == nb::dtype<uint8_t>()   ? Dtype::kUint8
                        : array.dtype() == nb::dtype<int32_t>() ? Dtype::kInt32
                        : array.dtype() == nb::dtype<float>()   ? Dtype::kFloat32
                                                                : Dtype::kOther;
    TensorView view{array.data(), dtype, static_cast<int>(array.ndim()), {}};
    for (int axis = 0; axis < view.rank; ++axis) view.sizes[axis] = array.shape(axis);
    return view;
  }

  int64_t integer(int index) const override { return get<int64_t>(index); }
  double number(int index) const override { return get<double>(index); }
  bool flag(int index) const override { return get<bool>(index); }

  float* output(int rows, int columns) override {
    result = nb::module_::import_("numpy").attr("empty")(nb::make_tuple(rows, columns), "float32");
    return nb::cast<nb::ndarray<float>>(result).data();
  }

  nb::object result;

 private:
  template <class T>
  T get(int index) const {
    T value;
    require(nb::try_cast(values_[index], value, false), "an argument", "is of the wrong kind");
    return value;
  }

  const nb::tuple& values_;
};

}  // namespace

nb::object call_operator(const std::string& name, const nb::tuple& values, int threads,
                         const std::string& kernels) {
  for (const Operator& op : kOperators) {
    if (op.name != "nibblelm::" + name + ".out") continue;
    Reader::in_range("the argument count", values.size(), op.arity, op.arity);
    Executor executor(Reader::in_range("threads", threads, 1, 1024), kernels);
    PythonArguments arguments(values);
    op.run(arguments, executor);
    return arguments.result;
  }
  throw BadCall("there is no operator " + name);
}

}  // namespace nibble

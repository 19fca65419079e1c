#include "binding/call_operator.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "operators/reader.h"

namespace nb = nanobind;

namespace nibble {
namespace {

Dtype dtype_of(nb::dlpack::dtype type) {
  constexpr nb::dlpack::dtype kHalf{static_cast<uint8_t>(nb::dlpack::dtype_code::Float), 16, 1};
  constexpr nb::dlpack::dtype kBFloat16{static_cast<uint8_t>(nb::dlpack::dtype_code::Bfloat), 16,
                                        1};
  return type == nb::dtype<uint8_t>()   ? Dtype::kUint8
         : type == nb::dtype<int8_t>()  ? Dtype::kInt8
         : type == nb::dtype<int32_t>() ? Dtype::kInt32
         : type == nb::dtype<int64_t>() ? Dtype::kInt64
         : type == kHalf                ? Dtype::kFloat16
         : type == kBFloat16            ? Dtype::kBFloat16
         : type == nb::dtype<float>()   ? Dtype::kFloat32
                                        : Dtype::kOther;
}

class PythonArguments final : public Arguments {
 public:
  explicit PythonArguments(const nb::tuple& values) : values_(values) {}

  std::optional<TensorView> tensor(int index) const override {
    if (is_none(index)) return std::nullopt;
    const auto array = get<nb::ndarray<nb::c_contig, nb::device::cpu>>(index);
    require(array.ndim() <= TensorView::kMaxRank, "a tensor", "has too many dimensions");
    TensorView view{array.data(), dtype_of(array.dtype()), static_cast<int>(array.ndim()), {}};
    for (int axis = 0; axis < view.rank; ++axis) view.sizes[axis] = array.shape(axis);
    return view;
  }

  bool is_none(int index) const override { return values_[index].is_none(); }
  int64_t integer(int index) const override { return get<int64_t>(index); }
  double number(int index) const override { return get<double>(index); }
  bool flag(int index) const override { return get<bool>(index); }

  void* output_of(Dtype dtype, Sizes sizes) override {
    const char* type = dtype == Dtype::kFloat16 ? "float16" : "float32";
    result = nb::module_::import_("numpy").attr("empty")(std::vector<int32_t>(sizes), type);
    return nb::cast<nb::ndarray<>>(result).data();
  }

  nb::object result = nb::none();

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

nb::object call_operator(const std::vector<Operator>& operators, const std::string& name,
                         const nb::tuple& values, Executor& executor) {
  for (const Operator& op : operators) {
    if (op.name != name) continue;
    Reader::in_range("the argument count", values.size(), op.arity, op.arity);
    PythonArguments arguments(values);
    op.run(arguments, executor);
    return arguments.result;
  }
  throw BadCall("there is no operator " + name);
}

}  // namespace nibble

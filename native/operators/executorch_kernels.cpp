#include "operators/executorch_kernels.h"

#include <executorch/runtime/kernel/kernel_includes.h>

#include <chrono>
#include <utility>

#include "operators/operators.h"
#include "operators/reader.h"

namespace nibble {
namespace {

namespace et = executorch::runtime;
using executorch::aten::ScalarType;

thread_local KernelScope* current_scope = nullptr;

Dtype dtype_of(ScalarType type) {
  switch (type) {
    case ScalarType::Byte:
      return Dtype::kUint8;
    case ScalarType::Int:
      return Dtype::kInt32;
    case ScalarType::Float:
      return Dtype::kFloat32;
    default:
      return Dtype::kOther;
  }
}

// EValue's own getters abort on a wrong kind, so each use is guarded.
class StackArguments final : public Arguments {
 public:
  StackArguments(et::Span<et::EValue*> stack, int arity) : stack_(stack), arity_(arity) {
    require(stack.size() > static_cast<size_t>(arity), "the call", "has too few arguments");
  }

  std::optional<TensorView> tensor(int index) const override {
    if (stack_[index]->isNone()) return std::nullopt;
    const auto& tensor = value(index, &et::EValue::isTensor).toTensor();
    require(tensor.dim() <= TensorView::kMaxRank, "a tensor", "has too many dimensions");
    TensorView view{tensor.mutable_data_ptr(),
                    dtype_of(tensor.scalar_type()),
                    static_cast<int>(tensor.dim()),
                    {}};
    for (int axis = 0; axis < view.rank; ++axis) view.sizes[axis] = tensor.size(axis);
    return view;
  }

  int64_t integer(int index) const override { return value(index, &et::EValue::isInt).toInt(); }
  double number(int index) const override { return value(index, &et::EValue::isDouble).toDouble(); }
  bool flag(int index) const override { return value(index, &et::EValue::isBool).toBool(); }

  float* output(int rows, int columns) override {
    auto& out = value(arity_, &et::EValue::isTensor).toTensor();
    const int32_t sizes[] = {rows, columns};
    require(out.scalar_type() == ScalarType::Float, "the result", "is not float32");
    require(et::resize_tensor(out, et::ArrayRef<int32_t>(sizes, 2)) == et::Error::Ok, "the result",
            "does not fit its planned memory");
    float* data = out.mutable_data_ptr<float>();
    require(data && reinterpret_cast<uintptr_t>(data) % 4 == 0, "the result", "has no memory");
    return data;
  }

 private:
  et::EValue& value(int index, bool (et::EValue::*is_kind)() const) const {
    require((stack_[index]->*is_kind)(), "an argument", "is of the wrong kind");
    return *stack_[index];
  }

  et::Span<et::EValue*> stack_;
  int arity_;
};

template <size_t Index>
void kernel(et::KernelRuntimeContext& context, et::Span<et::EValue*> stack) {
  constexpr Operator op = kOperators[Index];
  if (!current_scope) {
    ET_LOG(Error, "%s needs a nibble::KernelScope on this thread", op.name);
    return context.fail(et::Error::InvalidState);
  }
  try {
    StackArguments arguments(stack, op.arity);
    if (!current_scope->seconds) return op.run(arguments, current_scope->executor);
    const auto began = std::chrono::steady_clock::now();
    op.run(arguments, current_scope->executor);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - began;
    (*current_scope->seconds)[op.name] += taken.count();
  } catch (const std::exception& error) {
    current_scope->failure = std::string(op.name) + ": " + error.what();
    context.fail(et::Error::InvalidArgument);
  }
}

template <size_t... Index>
std::vector<et::Kernel> kernels(std::index_sequence<Index...>) {
  return {et::Kernel(kOperators[Index].name, kernel<Index>)...};
}

}  // namespace

std::vector<et::Kernel> executorch_kernels() {
  return kernels(std::make_index_sequence<std::size(kOperators)>());
}

KernelScope::KernelScope(Executor& executor)
    : executor(executor), outer_(std::exchange(current_scope, this)) {}

KernelScope::~KernelScope() { current_scope = outer_; }

}  // namespace nibble

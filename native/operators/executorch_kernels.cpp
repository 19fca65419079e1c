#include "operators/executorch_kernels.h"

#include <executorch/runtime/kernel/kernel_includes.h>

#include <chrono>
#include <utility>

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
    case ScalarType::Char:
      return Dtype::kInt8;
    case ScalarType::Long:
      return Dtype::kInt64;
    case ScalarType::Half:
      return Dtype::kFloat16;
    case ScalarType::BFloat16:
      return Dtype::kBFloat16;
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
    if (is_none(index)) return std::nullopt;
    const auto& tensor = value(index, &et::EValue::isTensor).toTensor();
    require(tensor.dim() <= TensorView::kMaxRank, "a tensor", "has too many dimensions");
    TensorView view{tensor.mutable_data_ptr(),
                    dtype_of(tensor.scalar_type()),
                    static_cast<int>(tensor.dim()),
                    {}};
    for (int axis = 0; axis < view.rank; ++axis) view.sizes[axis] = tensor.size(axis);
    return view;
  }

  bool is_none(int index) const override { return stack_[index]->isNone(); }
  int64_t integer(int index) const override { return value(index, &et::EValue::isInt).toInt(); }
  double number(int index) const override { return value(index, &et::EValue::isDouble).toDouble(); }
  bool flag(int index) const override { return value(index, &et::EValue::isBool).toBool(); }

  void* output_of(Dtype dtype, Sizes sizes) override {
    auto& out = value(arity_, &et::EValue::isTensor).toTensor();
    require(dtype_of(out.scalar_type()) == dtype, "the result", "has the wrong element type");
    require(
        et::resize_tensor(out, et::ArrayRef<int32_t>(sizes.begin(), sizes.size())) == et::Error::Ok,
        "the result", "does not fit its planned memory");
    void* data = out.mutable_data_ptr();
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

}  // namespace

void run_as_kernel(const Operator& op, et::KernelRuntimeContext& context,
                   et::Span<et::EValue*> stack) {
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
  } catch (const std::bad_alloc&) {
    context.fail(et::Error::MemoryAllocationFailed);
  } catch (const std::exception& error) {
    current_scope->failure = std::string(op.name) + ": " + error.what();
    context.fail(et::Error::InvalidArgument);
  }
}

std::vector<et::Kernel> executorch_kernels() { return kernels_of<kOperators>(); }

void check(et::Error error, const char* doing) {
  if (error == et::Error::Ok) return;
  if (error == et::Error::MemoryAllocationFailed) throw std::bad_alloc();
  throw std::runtime_error(std::string("ExecuTorch could not ") + doing + " (" +
                           et::to_string(error) + ")");
}

KernelScope::KernelScope(Executor& executor)
    : executor(executor), outer_(std::exchange(current_scope, this)) {}

KernelScope::~KernelScope() { current_scope = outer_; }

}  // namespace nibble

// The operators as ExecuTorch kernels.
#pragma once

#include <executorch/runtime/kernel/operator_registry.h>

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "operators/operators.h"

namespace nibble {

// For Module::load_method. They are not registered globally, where a second registration of a name
// would abort the process.
std::vector<executorch::runtime::Kernel> executorch_kernels();

void run_as_kernel(const Operator& op, executorch::runtime::KernelRuntimeContext& context,
                   executorch::runtime::Span<executorch::runtime::EValue*> stack);

// A kernel is a bare function pointer, so each operator needs a function of its own.
template <const auto& Table, size_t... Index>
std::vector<executorch::runtime::Kernel> kernels_of(std::index_sequence<Index...>) {
  return {executorch::runtime::Kernel(Table[Index].name, [](auto& context, auto stack) {
    run_as_kernel(Table[Index], context, stack);
  })...};
}

// As executorch_kernels(), for any array of operators.
template <const auto& Table>
std::vector<executorch::runtime::Kernel> kernels_of() {
  return kernels_of<Table>(std::make_index_sequence<std::size(Table)>());
}

// Unless `error` is Ok, throws std::bad_alloc, or std::runtime_error: "ExecuTorch could not
// <doing>".
void check(executorch::runtime::Error error, const char* doing);

using OperatorSeconds = std::map<std::string, double, std::less<>>;

// While one lives, the kernels that this thread calls run on `executor`.
class KernelScope {
 public:
  explicit KernelScope(Executor& executor);
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;

  Executor& executor;
  std::string failure;                 // why an operator refused its call, if one did
  OperatorSeconds* seconds = nullptr;  // if set, each call's time is added to it

 private:
  KernelScope* outer_;
};

}  // namespace nibble

// The operators as ExecuTorch kernels.
#pragma once

#include <executorch/runtime/kernel/operator_registry.h>

#include <map>
#include <string>
#include <vector>

#include "kernels/executor.h"

namespace nibble {

// For Module::load_method. They are not registered globally, where a second registration of a name
// would abort the process.
std::vector<executorch::runtime::Kernel> executorch_kernels();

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

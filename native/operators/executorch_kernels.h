// The operators as ExecuTorch kernels.
#pragma once

#include <executorch/runtime/kernel/operator_registry.h>

#include <string>
#include <vector>

#include "kernels/executor.h"

namespace nibble {

// For Module::load_method. They are not registered globally, where a second registration of a name
// would abort the process.
std::vector<executorch::runtime::Kernel> executorch_kernels();

// While one lives, the kernels that this thread calls run on `executor`.
class KernelScope {
 public:
  explicit KernelScope(Executor& executor);
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;

  Executor& executor;
  std::string failure;  // why an operator refused its call, if one did

 private:
  KernelScope* outer_;
};

}  // namespace nibble

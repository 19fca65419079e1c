// The buffers that a loaded program's memory plan asks for.
#pragma once

#include <executorch/runtime/core/hierarchical_allocator.h>
#include <executorch/runtime/executor/method_meta.h>

#include <cstdlib>
#include <memory>
#include <optional>
#include <vector>

namespace nibble {

// ExecuTorch's Module would fill the whole plan with zeros. This touches none of it.
class PlannedMemory {
 public:
  // Throws std::bad_alloc if the system refuses.
  executorch::runtime::HierarchicalAllocator* reserve(
      const executorch::runtime::MethodMeta& method);

 private:
  std::vector<std::unique_ptr<void, decltype(&std::free)>> buffers_;
  std::vector<executorch::runtime::Span<uint8_t>> spans_;
  std::optional<executorch::runtime::HierarchicalAllocator> allocator_;
};

}  // namespace nibble

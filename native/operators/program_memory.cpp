#include "operators/program_memory.h"

#include "operators/executorch_kernels.h"

namespace nibble {

namespace et = executorch::runtime;

et::HierarchicalAllocator* PlannedMemory::reserve(const et::MethodMeta& method) {
  constexpr size_t kOverread = 64;  // XNNPACK's kernels read whole vectors past a tensor's end
  for (size_t index = 0; index < method.num_memory_planned_buffers(); ++index) {
    const auto size = method.memory_planned_buffer_size(index);
    check(size.error(), "size the program's memory");
    void* memory = *size < 0 ? nullptr : std::calloc(*size + kOverread, 1);
    if (!memory) throw std::bad_alloc();
    buffers_.emplace_back(memory, &std::free);
    spans_.emplace_back(static_cast<uint8_t*>(memory), *size);
  }
  return &allocator_.emplace(et::Span<et::Span<uint8_t>>(spans_.data(), spans_.size()));
}

}  // namespace nibble

#include "operators/program_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

#include "operators/executorch_kernels.h"

namespace nibble {

namespace et = executorch::runtime;

MappedFile::MappedFile(const std::filesystem::path& path) : size(std::filesystem::file_size(path)) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  void* start = file < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  const int error = errno;
  close(file);
  if (start == MAP_FAILED) throw std::system_error(error, std::generic_category(), "cannot map it");
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);  // decode sweeps all the weights for every token
#endif
  data.reset(start, [size = size](void* mapped) { munmap(mapped, size); });
}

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

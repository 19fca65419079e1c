#include "operators/mapped_file.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <system_error>

namespace nibble {

// The signal handler walks a list of these without a lock, so they are reused and never freed.
struct Mapping {
  std::atomic<bool> is_taken{true};
  std::atomic<bool> was_cut_short{false};
  std::atomic<char*> weights{nullptr};
  std::atomic<size_t> size{0};
  Mapping* next = nullptr;
};

namespace {

std::atomic<Mapping*> mappings{nullptr};
struct sigaction earlier_action;

void* map_zeros(void* start, size_t size, int protection) {
  return mmap(start, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

void on_bus_error(int signal, siginfo_t* info, void* context) {
  const char* address = static_cast<char*>(info->si_addr);
  for (Mapping* mapping = mappings; mapping; mapping = mapping->next) {
    char* weights = mapping->weights;
    if (weights && weights <= address && address < weights + mapping->size) {
      mapping->was_cut_short = true;
      if (map_zeros(weights, mapping->size, PROT_READ) != MAP_FAILED) return;
    }
  }
  // Not ours: it goes where it would have gone.
  if (earlier_action.sa_flags & SA_SIGINFO) {
    return earlier_action.sa_sigaction(signal, info, context);
  }
  sigaction(SIGBUS, &earlier_action, nullptr);
  raise(signal);
}

Mapping* take_mapping() {
  [[maybe_unused]] static const int installed = [] {
    struct sigaction action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    return sigaction(SIGBUS, &action, &earlier_action);
  }();
  for (Mapping* mapping = mappings; mapping; mapping = mapping->next) {
    if (!mapping->is_taken.exchange(true)) return mapping;
  }
  auto* mapping = new Mapping;
  while (!mappings.compare_exchange_weak(mapping->next, mapping)) {
  }
  return mapping;
}

// The bytes before a .pte's weights, in whole pages. Its extended header has their count.
size_t instruction_bytes(int file, size_t file_size) {
  struct {
    char start[8], magic[4], length[4];
    uint64_t program_size;
  } header = {};
  const bool is_stated = pread(file, &header, sizeof header, 0) == sizeof header &&
                         std::memcmp(header.magic, "eh00", 4) == 0;
  const size_t size = is_stated ? std::min<uint64_t>(header.program_size, file_size) : file_size;
  const size_t page = sysconf(_SC_PAGESIZE);
  return std::min((size + page - 1) / page * page, file_size);
}

void expect(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), "cannot map it");
}

}  // namespace

MappedFile::MappedFile(const std::filesystem::path& path) : size(std::filesystem::file_size(path)) {
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  expect(file >= 0);
  const std::shared_ptr<void> closer(nullptr, [file](void*) { close(file); });

  void* mapped = mmap(nullptr, size, PROT_READ, MAP_SHARED, file, 0);
  expect(mapped != MAP_FAILED);
  mapping_ = take_mapping();
  data.reset(mapped, [size = size, mapping = mapping_](void* start) {
    mapping->weights = nullptr;
    munmap(start, size);
    mapping->is_taken = false;
  });
#ifdef MADV_HUGEPAGE
  madvise(mapped, size, MADV_HUGEPAGE);  // decode sweeps all the weights for every token
#endif

  // ExecuTorch follows the offsets in the instructions at every step, so they must not change.
  char* start = static_cast<char*>(mapped);
  const size_t copied = instruction_bytes(file, size);
  expect(copied == 0 || map_zeros(start, copied, PROT_READ | PROT_WRITE) != MAP_FAILED);
  for (size_t done = 0; done < copied;) {
    const ssize_t count = pread(file, start + done, copied - done, done);
    expect(count >= 0);
    if (count == 0) break;
    done += count;
  }
  mapping_->was_cut_short = false;
  mapping_->size = size - copied;
  mapping_->weights = start + copied;
}

bool MappedFile::was_cut_short() const { return mapping_->was_cut_short; }

}  // namespace nibble

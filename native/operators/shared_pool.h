// ExecuTorch's thread pool, of which a process has one.
//
// A delegate keeps the pool's address for life, so the pool can never be replaced by one of another
// size. Programs take turns with it instead, and each turn sets how many of its threads work. Our
// kernels use it too: a second pool's spinning threads would take the cores from this one's.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <mutex>

struct pthreadpool;

namespace nibble {

class SharedPool {
 public:
  explicit SharedPool(int threads);

  // As many as were asked for, unless the pool has fewer. On macOS, one or all.
  int threads() const { return threads_; }

  // While one lives, the pool is this thread's alone.
  class Turn {
   public:
    explicit Turn(const SharedPool& share);
    ~Turn();

    static const Turn& current();

    int threads() const { return threads_; }

    // Calls task(index, thread) for each index below `count`. Tasks must not throw.
    template <class Task>
    void run(int count, const Task& task) const {
      dispatch(count, &task, [](void* erased, size_t thread, size_t index) {
        (*static_cast<const Task*>(erased))(static_cast<int>(index), static_cast<int>(thread));
      });
    }

   private:
    void dispatch(int count, const void* task, void (*call)(void*, size_t, size_t)) const;

    std::lock_guard<std::mutex> lock_;
    pthreadpool* pool_;
    size_t threads_before_;
    int threads_;
  };

 private:
  pthreadpool* pool_;
  int threads_;
  pid_t process_ = getpid();
};

}  // namespace nibble

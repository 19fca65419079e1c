#include "operators/shared_pool.h"

#include <executorch/extension/threadpool/threadpool_guard.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <atomic>
#include <cstdint>
#include <stdexcept>

// ExecuTorch's wheel exports these, but ships no header for them.
namespace executorch::extension::threadpool {
pthreadpool* get_pthreadpool();
}
#ifndef __APPLE__
extern "C" {
size_t pthreadpool_get_threads_count(pthreadpool*);
size_t pthreadpool_set_threads_count(pthreadpool*, size_t threads);  // returns what it granted
void pthreadpool_parallelize_1d_with_thread(pthreadpool*, void (*)(void*, size_t, size_t),
                                            void* context, size_t count, uint32_t flags);
}
#endif

namespace nibble {
namespace {

#ifdef __APPLE__
// The wheel for macOS hides pthreadpool's functions. What it does export can only switch the pool
// off, so a turn there has one thread or all of them.
using executorch::extension::threadpool::NoThreadPoolGuard;

size_t pthreadpool_get_threads_count(pthreadpool*) {
  return NoThreadPoolGuard::is_enabled() ? 1 : executorch::extension::get_thread_count();
}

size_t pthreadpool_set_threads_count(pthreadpool* pool, size_t threads) {
  NoThreadPoolGuard::set_enabled(threads == 1);
  return pthreadpool_get_threads_count(pool);
}

void pthreadpool_parallelize_1d_with_thread(pthreadpool* pool, void (*call)(void*, size_t, size_t),
                                            void* context, size_t count, uint32_t) {
  std::atomic<size_t> next = 0;
  const auto work = [&](int64_t thread, int64_t) {
    for (size_t index = next++; index < count; index = next++) call(context, thread, index);
  };
  executorch::extension::parallel_for(0, pthreadpool_get_threads_count(pool), 1, work);
}
#endif

std::mutex turn_mutex;
const SharedPool::Turn* current_turn = nullptr;

}  // namespace

SharedPool::SharedPool(int threads)
    : pool_(executorch::extension::threadpool::get_pthreadpool()), threads_(threads) {
  threads_ = Turn(*this).threads();
}

SharedPool::Turn::Turn(const SharedPool& share)
    : lock_(turn_mutex), pool_(share.pool_), threads_before_(pthreadpool_get_threads_count(pool_)) {
  const bool forked = share.process_ != getpid();  // and so left without the workers
#ifdef __APPLE__
  if (forked && share.threads_ > 1) {
    throw std::invalid_argument(
        "On macOS, load an xnnpack file after forking, or with one thread.");
  }
#endif
  threads_ = pthreadpool_set_threads_count(pool_, forked ? 1 : share.threads_);
  current_turn = this;
}

SharedPool::Turn::~Turn() {
  current_turn = nullptr;
  pthreadpool_set_threads_count(pool_, threads_before_);
}

const SharedPool::Turn& SharedPool::Turn::current() { return *current_turn; }

void SharedPool::Turn::dispatch(int count, const void* task,
                                void (*call)(void*, size_t, size_t)) const {
  pthreadpool_parallelize_1d_with_thread(pool_, call, const_cast<void*>(task), count, 0);
}

}  // namespace nibble

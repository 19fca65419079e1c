#include "operators/shared_pool.h"

#include <cstdint>

// ExecuTorch's wheel exports these, but ships no header for them.
namespace executorch::extension::threadpool {
pthreadpool* get_pthreadpool();
}
extern "C" {
size_t pthreadpool_get_threads_count(pthreadpool*);
size_t pthreadpool_set_threads_count(pthreadpool*, size_t threads);  // returns what it granted
void pthreadpool_parallelize_1d_with_thread(pthreadpool*, void (*)(void*, size_t, size_t),
                                            void* context, size_t count, uint32_t flags);
}

namespace nibble {
namespace {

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

#include "kernels/thread_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>

namespace nibble {
namespace {

// Long enough to bridge the sampling between two steps. After it an idle process uses no CPU.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kSpinsPerYield = 256;

// How many forks lie between the first process and this one. getpid() would be a system call a job.
int generation() {
  static int forks = 0;
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { ++forks; });
  return forks;
}

// Spins briefly, then offers the core to any thread that lacks one.
template <class Condition>
bool spin_for(const Condition& done) {
  for (int spin = 0; spin < kSpinsPerYield; ++spin) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` takes no time on most cores
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : shares_(threads), generation_(generation()) {
  try {
    for (int thread = 1; thread < threads; ++thread) {
      crew_->workers.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() {
  if (is_inherited()) {
    crew_.release();  // joining the workers would take for ever
  } else {
    stop();
  }
}

bool ThreadPool::is_inherited() const { return generation_ != generation(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(crew_->mutex);
    stopping_ = true;
  }
  crew_->wake.notify_all();
  for (std::thread& worker : crew_->workers) worker.join();
}

void ThreadPool::dispatch(int count, const void* task, Call call) {
  if (count <= 1 || size() == 1 || is_inherited()) {
    for (int index = 0; index < count; ++index) call(task, index, 0);
    return;
  }
  for (int thread = 0; thread < size(); ++thread) {
    shares_[thread].next.store(int64_t{count} * thread / size(), std::memory_order_relaxed);
    shares_[thread].end = int64_t{count} * (thread + 1) / size();
  }
  task_ = task;
  call_ = call;
  ++job_;
  if (sleeping_ > 0) {
    const std::lock_guard lock(crew_->mutex);
    crew_->wake.notify_all();
  }
  drain(0);
  ++job_;
  while (!spin_for([&] { return working_ == 0; })) {
  }
}

void ThreadPool::drain(int thread) {
  for (int turn = 0; turn < size(); ++turn) {
    Share& share = shares_[(thread + turn) % size()];
    for (int left; (left = share.end - share.next.load(std::memory_order_relaxed)) > 0;) {
      // A claim waits for all earlier stores, so each takes a third of what is left.
      const int claimed = (left + 2) / 3;
      const int first = share.next.fetch_add(claimed, std::memory_order_relaxed);
      const int end = std::min(first + claimed, share.end);
      for (int index = first; index < end; ++index) call_(task_, index, thread);
    }
  }
}

void ThreadPool::serve(int thread) {
  for (uint64_t job = await_job(0); !stopping_; job = await_job(job)) {
    // Announce, then look again: either the caller sees this worker, or it sees the job closed.
    ++working_;
    if (job_ == job) drain(thread);
    --working_;
  }
}

uint64_t ThreadPool::await_job(uint64_t last_job) {
  uint64_t job = 0;
  const auto called = [&] {
    job = job_;
    return (job % 2 == 1 && job != last_job) || stopping_;
  };
  while (!spin_for(called)) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    const uint64_t seen = job;
    while (std::chrono::steady_clock::now() < deadline) {
      if (spin_for(called)) return job;
    }
    // Any job ends the sleep, even one that is over by then: the next will follow closely.
    std::unique_lock lock(crew_->mutex);
    ++sleeping_;
    crew_->wake.wait(lock, [&] { return job_ != seen || stopping_; });
    --sleeping_;
  }
  return job;
}

}  // namespace nibble

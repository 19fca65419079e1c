#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace nibble {

// Fork and join for jobs of a few microseconds, of which a token has hundreds.
//
// Each thread starts on its own run of tasks, so that it reads weights as one stream, and then
// takes what the others have left, which evens out unequal cores. The caller waits only for
// workers that have joined in, so one that is asleep or has no core holds nothing up.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return static_cast<int>(shares_.size()); }

  // Calls task(index, thread) for each index below `count`. Tasks must not throw.
  template <class Task>
  void run(int count, const Task& task) {
    dispatch(count, &task, [](const void* erased, int index, int thread) {
      (*static_cast<const Task*>(erased))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* task, int index, int thread);

  // 128 bytes keep neighbours off one cache line on Apple's cores too.
  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  struct Crew {
    std::vector<std::thread> workers;
    std::mutex mutex;
    std::condition_variable wake;
  };

  void dispatch(int count, const void* task, Call call);
  void drain(int thread);
  void serve(int thread);
  uint64_t await_job(uint64_t last_job);
  void stop();
  bool is_inherited() const;  // by a forked child, which has none of the workers

  std::vector<Share> shares_;
  int generation_;
  std::unique_ptr<Crew> crew_ = std::make_unique<Crew>();

  alignas(128) std::atomic<uint64_t> job_{0};  // odd while workers may join
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<int> working_{0};
  std::atomic<int> sleeping_{0};
  std::atomic<bool> stopping_{false};
};

}  // namespace nibble

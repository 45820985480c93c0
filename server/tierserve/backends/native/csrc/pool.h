// A work-stealing thread pool. A job waits for its tasks and not for every thread, so if the system deschedules a
// thread to run the HTTP process, the others take over its share.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "model.h"

namespace tierserve {

struct Task {
  int index;
  int upcoming;  // the task that this thread will likely get next, or -1
  int thread;
};

class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(shares_.size()); }

  // Each thread starts on a stretch of its own, so it reads memory in order and knows what to prefetch.
  int first_task(int tasks, int thread) const { return int((int64_t(tasks) * thread + threads() - 1) / threads()); }

  // Calls body(Task) for every task. The caller works too, as thread 0.
  template <class Body>
  void run(int tasks, const Body& body) {
    if (tasks == 1) return body(Task{0, -1, 0});
    if (tasks > 1)
      share_out(tasks, &body, [](const void* erased, Task task) { (*static_cast<const Body*>(erased))(task); });
  }

 private:
  using Call = void (*)(const void*, Task);

  // Unclaimed tasks. The owner takes from the front and the others from the back. Without the alignment, Clang
  // would make its atomic operations calls into a library.
  struct alignas(8) Stretch {
    int32_t front, back;
  };
  struct alignas(kLineBytes) Share {
    std::atomic<Stretch> left{Stretch{0, 0}};
  };

  // Somewhere to wait for a condition on atomics: spinning at first, then asleep.
  class alignas(kLineBytes) Signal {
   public:
    template <class Ready>
    void wait(const Ready& ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void share_out(int tasks, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  alignas(kLineBytes) std::atomic<uint64_t> jobs_{0};
  std::atomic<bool> stopping_{false};
  const void* body_ = nullptr;  // a thread reads it only after claiming a task, so the job cannot have ended
  Call call_ = nullptr;
  alignas(kLineBytes) std::atomic<int> unfinished_{0};
  Signal posted_, finished_;
};

}  // namespace tierserve

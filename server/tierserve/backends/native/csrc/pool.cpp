#include "pool.h"

#include <algorithm>
#include <chrono>

namespace tierserve {
namespace {

// Longer than nearly all waits within a step, and about what it costs to wake a thread in a virtual machine.
// A longer wait means that another thread was descheduled, and sleeping frees this core for it.
constexpr std::chrono::microseconds kSpin{50};

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

}  // namespace

template <class Ready>
void Pool::Signal::wait(const Ready& ready) {
  if (ready()) return;
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    relax();
    if (ready()) return;
  } while (std::chrono::steady_clock::now() < deadline);
  std::unique_lock lock(mutex_);
  sleepers_++;
  changed_.wait(lock, [&] { return ready(); });
  sleepers_--;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  {
    std::lock_guard lock(mutex_);
  }  // a sleeper is now either waiting or yet to test its condition
  changed_.notify_all();
}

Pool::Pool(int threads) : shares_(std::max(threads, 1)) {
  try {
    for (int thread = 1; thread < threads; thread++) workers_.emplace_back(&Pool::serve, this, thread);
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  posted_.notify();
  for (std::thread& worker : workers_) worker.join();
}

void Pool::share_out(int tasks, const void* body, Call call) {
  body_ = body;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int thread = 0; thread < threads(); thread++)
    shares_[thread].left.store({first_task(tasks, thread), first_task(tasks, thread + 1)}, std::memory_order_release);
  jobs_++;
  posted_.notify();
  work(0);
  finished_.wait([&] { return unfinished_ == 0; });
}

void Pool::work(int thread) {
  int done = 0;
  for (int offset = 0; offset < threads(); offset++) {
    std::atomic<Stretch>& share = shares_[(thread + offset) % threads()].left;
    const bool own = offset == 0;
    for (Stretch left = share; left.front < left.back; left = share) {
      const Stretch rest{left.front + own, left.back - !own};
      if (!share.compare_exchange_weak(left, rest)) continue;
      const int upcoming = rest.front == rest.back ? -1 : own ? rest.front : rest.back - 1;
      call_(body_, {own ? left.front : rest.back, upcoming, thread});
      done++;
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.notify();
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    posted_.wait([&] { return jobs_ != seen || stopping_; });
    if (stopping_) return;
    seen = jobs_;
    work(thread);
  }
}

}  // namespace tierserve

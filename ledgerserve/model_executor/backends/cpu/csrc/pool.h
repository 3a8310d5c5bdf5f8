// The threads that run a job's tasks, and their scratch memory.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace ledgerserve {

// Each thread works through its own contiguous share of the tasks, then steals from the ends of the others'. A job
// ends when its tasks are done, not when every thread has reported, so a thread that sleeps or has lost its core holds
// up nothing but the tasks that it may have claimed. One caller at a time, who works as thread 0.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return static_cast<int>(seats_.size()); }

  // The first task of a thread's share. The share ends where the next thread's begins.
  int share(int tasks, int thread) const { return static_cast<int>(int64_t{tasks} * thread / threads()); }

  // Calls body(task, thread) once for each task, in any order. The body must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    const auto nothing = [](int) {};
    run(tasks, nothing, body);
  }

  // The same, and each thread that gets a task calls begin(thread) before its first.
  template <class Begin, class Body>
  void run(int tasks, const Begin& begin, const Body& body) {
    const auto job = [begin, body](int first, int end, int thread, bool begins) {
      if (begins) begin(thread);
      for (int task = first; task < end; ++task) body(task, thread);
    };
    post(tasks, &job, [](const void* j, auto... arguments) { (*static_cast<decltype(&job)>(j))(arguments...); });
  }

  // Calls body(task, thread, pool), with a pool of that thread alone. The body may throw, and so then does this.
  template <class Body>
  void run_nested(int tasks, const Body& body) {
    while (nested_.size() < seats_.size()) nested_.push_back(std::make_unique<Pool>(1));
    std::exception_ptr failure;
    std::atomic<bool> failed{false};
    run(tasks, [&](int task, int thread) {
      try {
        body(task, thread, *nested_[thread]);
      } catch (...) {
        if (!failed.exchange(true)) failure = std::current_exception();
      }
    });
    if (failure) std::rethrow_exception(failure);
  }

  // Scratch is aligned to a cache line, and is asked for between jobs. Asking for more loses what it held.
  char* shared_scratch(size_t bytes) { return shared_.reserve(bytes); }
  char* outer_scratch(size_t bytes) { return outer_.reserve(bytes); }  // For an operation that calls others.
  void reserve_scratch(size_t bytes_for_each_thread);
  char* scratch(int thread) const { return own_.data() + thread * own_stride_; }

 private:
  using Call = void (*)(const void* job, int first, int end, int thread, bool begins);

  class Scratch {
   public:
    char* reserve(size_t bytes);
    char* data() const { return reinterpret_cast<char*>(lines_.get()); }

   private:
    struct alignas(64) Line {
      char bytes[64];
    };
    std::unique_ptr<Line[]> lines_;
    size_t bytes_ = 0;
  };

  // Unclaimed tasks: the first in the low half, the end in the high half. Two lines, as they are prefetched in pairs.
  struct alignas(128) Seat {
    std::atomic<uint64_t> tasks{0};
  };

  // Waits by spinning briefly and then sleeping.
  class Signal {
   public:
    template <class Ready>
    void wait(const Ready& ready);
    void notify();

   private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable woken_;
  };

  void post(int tasks, const void* job, Call call);
  void serve(int thread);
  void work(int thread);
  std::pair<int, int> claim(int seat, bool own);
  void stop();

  std::vector<Seat> seats_;
  std::vector<std::thread> workers_;
  std::vector<std::unique_ptr<Pool>> nested_;
  Scratch shared_, outer_, own_;
  size_t own_stride_ = 0;

  alignas(128) std::atomic<uint64_t> posted_{0};  // Counts the jobs.
  std::atomic<bool> stopping_{false};
  const void* job_ = nullptr;
  Call call_ = nullptr;
  alignas(128) std::atomic<int> unfinished_{0};
  alignas(128) Signal started_, finished_;
};

}  // namespace ledgerserve

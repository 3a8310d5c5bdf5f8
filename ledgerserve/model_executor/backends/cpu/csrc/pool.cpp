#include "pool.h"

#include <chrono>

namespace ledgerserve {
namespace {

// Longer than the gaps within a step, and shorter than those between steps, when the front end wants the core. A caller
// that sleeps also frees its core for the preempted thread that it is waiting for.
constexpr std::chrono::microseconds kSpin{100};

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
    for (int i = 0; i < 32; ++i) {
      if (ready()) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);

  std::unique_lock lock(mutex_);
  ++sleepers_;
  woken_.wait(lock, ready);
  --sleepers_;
}

void Pool::Signal::notify() {
  if (sleepers_ == 0) return;
  // Whoever counted itself a sleeper but has yet to sleep holds the mutex, and would miss the call.
  mutex_.lock();
  mutex_.unlock();
  woken_.notify_all();
}

Pool::Pool(int threads) : seats_(threads) {
  try {
    for (int thread = 1; thread < threads; ++thread) workers_.emplace_back([this, thread] { serve(thread); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  ++posted_;
  started_.notify();
  for (std::thread& worker : workers_) worker.join();
}

char* Pool::Scratch::reserve(size_t bytes) {
  if (bytes > bytes_) {
    lines_.reset(new Line[bytes / sizeof(Line) + 1]);  // Left untouched, so only what is used becomes resident.
    bytes_ = bytes;
  }
  return data();
}

void Pool::reserve_scratch(size_t bytes_for_each_thread) {
  const size_t stride = (bytes_for_each_thread / 128 + 1) * 128;
  own_.reserve(stride * threads());
  own_stride_ = stride;
}

void Pool::post(int tasks, const void* job, Call call) {
  if (tasks == 0) return;
  if (tasks == 1 || workers_.empty()) return call(job, 0, tasks, 0, true);
  job_ = job;
  call_ = call;
  unfinished_.store(tasks, std::memory_order_relaxed);
  for (int seat = 0; seat < threads(); ++seat) {
    const uint64_t first = share(tasks, seat), end = share(tasks, seat + 1);
    seats_[seat].tasks.store(first | end << 32, std::memory_order_release);
  }
  ++posted_;
  started_.notify();
  work(0);
  finished_.wait([this] { return unfinished_ == 0; });
}

void Pool::serve(int thread) {
  for (uint64_t seen = 0;;) {
    started_.wait([&] { return posted_ != seen; });
    seen = posted_;
    if (stopping_) return;
    work(thread);
  }
}

// A late thread may find the tasks of a newer job than the one that woke it. That is safe: it looks at the job only
// while it holds a task, and the job cannot end until that task is counted.
void Pool::work(int thread) {
  int done = 0;
  for (int i = 0; i < threads(); ++i) {
    for (;;) {
      const auto [first, end] = claim((thread + i) % threads(), i == 0);
      if (first == end) break;
      call_(job_, first, end, thread, done == 0);
      done += end - first;
    }
  }
  if (done > 0 && unfinished_.fetch_sub(done) == done) finished_.notify();
}

// A claim waits for the thread's stores to reach the cache, so it takes many tasks while there are many.
std::pair<int, int> Pool::claim(int seat, bool own) {
  std::atomic<uint64_t>& tasks = seats_[seat].tasks;
  for (uint64_t range = tasks.load(std::memory_order_relaxed);;) {
    const int first = static_cast<int>(range & 0xffffffff), end = static_cast<int>(range >> 32);
    if (first >= end) return {0, 0};
    const int count = (end - first + 2) / 3;
    const uint64_t rest = own ? range + count : range - (uint64_t(count) << 32);
    if (tasks.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
      return own ? std::pair(first, first + count) : std::pair(end - count, end);
    }
  }
}

}  // namespace ledgerserve

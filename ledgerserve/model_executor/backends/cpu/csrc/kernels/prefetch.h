// Fetching what will be needed next from within the loops that work on what is here.

LS_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

LS_INLINE void prefetch(const void* from, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kCacheLine) prefetch(static_cast<const char*>(from) + i);
}

// Taking a line over from the core that last read it can cost more than a read from memory.
LS_INLINE void prefetch_to_write(void* to, size_t bytes) {
  for (size_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(static_cast<char*>(to) + i, 1);
}

// Walks through a range, a little in each round of a loop.
class Prefetcher {
 public:
  Prefetcher(const char* from, size_t bytes, int rounds) : at_(from), step_((bytes + rounds - 1) / rounds) {}

  LS_INLINE void fetch(int line) const { prefetch(at_ + line * kCacheLine); }
  LS_INLINE void advance() { at_ += step_; }

 private:
  const char* at_;
  size_t step_;
};

// The same, for any number of lines in a round. At `end` it goes on from `then`.
class Stream {
 public:
  Stream(const char* from, const char* end, const char* then, size_t step)
      : at_(uintptr_t(from)), end_(uintptr_t(end)), jump_(uintptr_t(then) - end_), step_(step) {
    jump_at_end();
  }

  // For a loop with short rounds.
  LS_INLINE void advance_one_vector() {
    prefetch(reinterpret_cast<const char*>(at_));
    at_ += sizeof(Words);
  }

  LS_INLINE void advance() {
    for (uintptr_t i = 0; i < step_; i += kCacheLine) prefetch(reinterpret_cast<const char*>(at_ + i));
    at_ += step_;
    jump_at_end();
  }

 private:
  LS_INLINE void jump_at_end() {
    if (at_ >= end_) at_ += jump_, end_ = UINTPTR_MAX;
  }

  uintptr_t at_, end_, jump_, step_;
};

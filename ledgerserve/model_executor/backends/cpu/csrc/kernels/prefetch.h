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

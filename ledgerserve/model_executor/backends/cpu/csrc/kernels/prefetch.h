// Fetching what will be needed next from within the loops that work on what is here.

LS_INLINE void prefetch(const void* address) { __builtin_prefetch(address); }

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

// Fetching what will be needed next from within the loops that work on what is here.

constexpr int kCacheLine = 64;

// A core that reads memory in order gets about two thirds of the bandwidth that it gets from eight places at once, so
// this walks a range as eight streams.
class Prefetcher {
 public:
  static constexpr int kStreams = 8;

  // Spreads `bytes` over `calls` calls of `fetch`. With too few calls, the end of each stream is left out.
  Prefetcher(const char* from, size_t bytes, int calls)
      : at_(from), stream_(bytes / kStreams), step_(std::min<size_t>(kCacheLine, (stream_ + calls - 1) / calls)) {}

  // One call is these for every stream in turn, so that a loop can put work between them.
  LS_INLINE void fetch(int stream) {
    __builtin_prefetch(at_ + stream * stream_);
    if (stream == kStreams - 1) at_ += step_;
  }

 private:
  const char* at_;
  size_t stream_, step_;
};

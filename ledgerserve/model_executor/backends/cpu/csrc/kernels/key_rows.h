// Stored rows that have only keys, which many heads read, and their products with queries.
//
// A strip is kStrip keys, each in one piece, and then a scale for each. So any choice of positions is as cheap to read
// as a run of them. Lanes hold queries here, and not positions.

constexpr int kTileKeys = kRowsInRegisters >= 8 ? 8 : 4;

template <class Stored>
struct KeyRows {
  using Element = typename Stored::Element;

  char* data;
  int dim;

  char* strip(int64_t place) const { return data + place / kStrip * kStrip * (dim * sizeof(Element) + sizeof(float)); }
  char* key(int64_t place) const { return strip(place) + place % kStrip * dim * sizeof(Element); }
  char* scale(int64_t place) const { return strip(place) + (kStrip * dim * sizeof(Element) + place % kStrip * 4); }

  void put(const Token& token, const Element* rounded, float its_scale) const {
    const int64_t place = token.place(token.position);
    std::memcpy(key(place), rounded, dim * sizeof(Element));
    store(scale(place), its_scale);
  }
};

// The positions that a token attends to, in ascending order.
struct Seen {
  const Token& token;
  int oldest, count;
  const int32_t* chosen = nullptr;  // Otherwise they follow one another.

  Seen(const Token& token, const Attention& layer)
      : token(token), oldest(layer.first_position), count(std::max(0, token.position + 1 - oldest)) {}

  int64_t place(int index) const { return token.place(chosen ? chosen[index] : oldest + index); }
};

// Up to kBlock keys, in N. Whole tiles are read, so the first key stands in for those past the last.
struct KeyBlock {
  const char* keys[kBlock + kTileKeys];
  float scales[kBlock];
  int count;

  static size_t widened_bytes(int dim) { return size_t{kBlock} * round_up(dim, 32) * sizeof(int16_t); }

  // Asks for a later block's scales, and for a line of every few keys, which has their pages looked up meanwhile.
  template <class Stored>
  static void fetch(KeyRows<Stored> rows, const Seen& seen, int first) {
    for (int i = first; i < std::min(first + kBlock, seen.count); i += 4) {
      const int64_t place = seen.place(i);
      prefetch(rows.scale(place)), prefetch(rows.key(place));
    }
  }

  template <class Stored>
  void find(KeyRows<Stored> rows, const Seen& seen, int first, char* widened) {
    count = std::min(kBlock, seen.count - first);
    for (int i = 0; i < count; ++i) {
      const int64_t place = seen.place(first + i);
      keys[i] = rows.key(place), scales[i] = load<float>(rows.scale(place));
      if constexpr (std::is_same_v<Stored, Float8>) {
        int16_t* to = reinterpret_cast<int16_t*>(widened) + i * round_up(rows.dim, 32);
        for (int d = 0; d < rows.dim; d += kLanes) Float8::widen(keys[i] + d, to + d);
        keys[i] = reinterpret_cast<char*>(to);
      }
    }
    std::fill(keys + count, std::end(keys), keys[0]);
    std::fill(scales + count, std::end(scales), 0.0f);
  }
};

// Up to kPair queries, with a lane each: their scales, and then for each word of a key, a pair of vectors.
template <class N>
class QueryPanel {
  using Element = typename N::Element;

 public:
  static size_t bytes(int dim) { return (dim / N::kPerWord + 1) * kStepBytes; }

  QueryPanel(char* data, int dim) : data_(data), words_(dim / N::kPerWord) {}

  void clear() const { std::memset(data_, 0, (words_ + 1) * kStepBytes); }

  void put(int lane, const Element* rounded, float scale) const {
    char* to = data_ + lane * 4;
    store(to, scale);
    LS_UNROLL
    for (int i = 0, words = words_; i < words; ++i)
      std::memcpy(to + (i + 1) * kStepBytes, rounded + i * N::kPerWord, 4);
  }

  // Writes the products of the first `lanes` queries with each key. With `adds`, to what was written before.
  void multiply(const KeyBlock& block, int lanes, Floats (*products)[2], bool adds) const {
    with_rows<2>(ceil_div(lanes, kLanes), [&](auto vectors) { multiply<vectors()>(block, products, adds); });
  }

 private:
  template <int kVectors>
  LS_NOINLINE void multiply(const KeyBlock& block, Floats (*products)[2], bool adds) const {
    const int key_bytes = words_ * 4;
    for (int first = 0; first < block.count; first += kTileKeys) {
      const char* const* keys = block.keys + first;
      typename N::Sum sums[kTileKeys][kVectors];
      LS_UNROLL
      for (int i = 0; i < kTileKeys * kVectors; ++i) sums[i / kVectors][i % kVectors] = typename N::Sum{};
      const char* queries = data_ + kStepBytes;
      for (ptrdiff_t at = 0; at < key_bytes;) {
        LS_UNROLL
        for (int k = 0; k < kTileKeys; ++k) prefetch(keys[kTileKeys + k] + at);
        for (const ptrdiff_t end = std::min<ptrdiff_t>(at + kCacheLine, key_bytes); at < end; at += 4) {
          Ints q[kVectors];
          LS_UNROLL
          for (int v = 0; v < kVectors; ++v) q[v] = load<Ints>(queries + v * sizeof(Words));
          queries += kStepBytes;
          LS_UNROLL
          for (int k = 0; k < kTileKeys; ++k) {
            const Ints word = Ints{} + load<int32_t>(keys[k] + at);
            LS_UNROLL
            for (int v = 0; v < kVectors; ++v) sums[k][v] = N::add(sums[k][v], q[v], word);
          }
        }
      }
      LS_UNROLL
      for (int i = 0; i < kTileKeys * kVectors; ++i) {
        const int k = i / kVectors, v = i % kVectors;
        Floats& product = products[first + k][v];
        const Floats scale = load(data_ + v * sizeof(Words)) * block.scales[first + k];
        product = fma(N::total(sums[k][v]), scale, adds ? product : Floats{});
      }
    }
  }

  char* data_;
  int words_;
};

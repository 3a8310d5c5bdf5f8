// Attention in both directions, within spans of tokens. Nothing is kept afterwards.
//
// A task rounds one KV head of a span into its scratch, and takes queries through it kPair at a time. Each query has a
// lane of its own, so the softmax never sums across lanes, and a query's bits depend on its span alone.

template <class N>
class BidirectionalTask {
  using Element = typename N::Element;
  static constexpr int kWord = N::kPerWord, kKeyTile = N::kTileRows;
  static constexpr int kKeys = round_up(128, kKeyTile* kWord);  // In one step of the running softmax.

  // Of the queries in hand. Whatever is [kPair] or [2] has a lane for each.
  struct Queries {
    uint32_t words[kMaxHeadDim / kWord][kPair];
    float scale[kPair];                         // Turns a product with a key into a score, in powers of 2.
    float result[kPair][kMaxHeadDim + kLanes];  // Still to be divided by the total.
    Floats largest[2], total[2];
    // Of one step.
    Floats exact[kKeys][2];  // First the products with the keys, then what each value is to be multiplied by.
    Words weights[kKeys / kWord][2];
    float weight_scale[kPair], shrink[kPair];
  };

 public:
  static size_t scratch_bytes(int dim, int count) {
    return sizeof(Queries) + padded(count) * ((dim + round_up(dim, kPair)) * sizeof(Element) + 2 * sizeof(float));
  }

  BidirectionalTask(const Op& op, Span span, int head, Rows turns, char* scratch)
      : op_(op),
        span_(span),
        head_(head),
        dim_(op.attention.head_dim),
        value_dim_(round_up(dim_, kPair)),
        turns_(turns),
        queries_(*reinterpret_cast<Queries*>(scratch)),
        values_(reinterpret_cast<Element*>(scratch + sizeof(Queries))),
        keys_(values_ + padded(span.count) * value_dim_),
        key_scales_(reinterpret_cast<float*>(keys_ + padded(span.count) * dim_)),
        value_scales_(key_scales_ + padded(span.count)) {}

  void run(int part, int parts) {
    const int fan = op_.attention.heads / op_.attention.kv_heads, tiles = ceil_div(span_.count, kPair);
    const int first_tile = cut(tiles, parts, part), end_tile = cut(tiles, parts, part + 1);
    if (first_tile == end_tile) return;
    for (int token = 0; token < padded(span_.count); ++token) store_kv(token);
    for (int head = head_ * fan; head < (head_ + 1) * fan; ++head) {
      for (int tile = first_tile; tile < end_tile; ++tile) {
        attend(span_.first + tile * kPair, std::min(kPair, span_.count - tile * kPair), head);
      }
    }
  }

 private:
  static int padded(int count) { return round_up(count, kKeyTile); }
  static_assert(kKeyTile % kWord == 0);

  // Keys are [tile][word][kKeyTile], and values [token / kWord][value_dim_][kWord]. Padding repeats the last token,
  // which leaves the largest score as it is, and gets no weight.
  void store_kv(int token) const {
    const Attention& layer = op_.attention;
    const int row = span_.first + std::min(token, span_.count - 1), dim = dim_, value_dim = value_dim_;
    const float *key = op_.input[row] + (layer.heads + head_) * dim, *value = key + layer.kv_heads * dim;
    prefetch(key + 4 * op_.input.stride, dim * sizeof(float));
    prefetch(value + 4 * op_.input.stride, dim * sizeof(float));
    alignas(kCacheLine) Element rounded[kMaxHeadDim];
    key_scales_[token] = turn_head<N>(key, layer, Norm{}, turns_[row], rounded);
    Element* to = keys_ + token / kKeyTile * kKeyTile * dim + token % kKeyTile * kWord;
    LS_UNROLL
    for (int d = 0; d < dim; d += kWord) std::memcpy(to + d * kKeyTile, rounded + d, 4);

    alignas(kCacheLine) float whole[kMaxHeadDim];
    NormedRow(value, dim, Norm{}).read(0, value_dim, whole);
    const float inverse = 1 / (value_scales_[token] = N::scale(whole, dim));
    to = values_ + token / kWord * kWord * value_dim;
    for (int d = 0; d < value_dim; d += kLanes, to += kLanes * kWord) {
      store(to, with_element(token % kWord, load<Words>(to), load(whole + d) * inverse));
    }
  }

  // Element 0 begins new words.
  static LS_INLINE Words with_element(int element, Words words, Floats v) {
    if constexpr (kWord == 1) return Words(v);
    return element ? words | Words(v + kRounder) << 16 : Words(v + kRounder) & 0xffff;
  }

  void attend(int first_row, int rows, int head) const {
    Queries& q = queries_;
    const int dim = dim_;
    if (rows < kPair) std::memset(q.words, 0, dim / kWord * sizeof *q.words), std::fill_n(q.scale, kPair, 0.0f);
    for (int r = 0; r < rows; ++r) {
      const float* query = op_.input[first_row + r] + head * dim;
      prefetch(query + kPair * op_.input.stride, dim * sizeof(float));
      prefetch_to_write(op_.result[first_row + r] + head * dim, dim * sizeof(float));
      alignas(kCacheLine) Element rounded[kMaxHeadDim];
      q.scale[r] =
          kLog2E * op_.attention.scale * turn_head<N>(query, op_.attention, Norm{}, turns_[first_row + r], rounded);
      LS_UNROLL
      for (int d = 0; d < dim; d += kWord) std::memcpy(&q.words[d / kWord][r], rounded + d, 4);
      for (int d = 0; d < value_dim_; d += kLanes) store(q.result[r] + d, Floats{});
    }
    for (int half = 0; half < 2; ++half) q.largest[half] = splat(-kInfinity), q.total[half] = Floats{};
    for (int first = 0, tiles = ceil_div(rows, N::kTileRows); first < span_.count; first += kKeys) {
      const int count = std::min(kKeys, span_.count - first);
      Floats top[2];
      score(first, count, top);
      for (int half = 0; half * kLanes < rows; ++half) soften(first, count, half, top[half]);
      for (int tile = 0; tile < tiles; ++tile) {
        const int r = cut(rows, tiles, tile);
        with_rows<N::kTileRows>(cut(rows, tiles, tile + 1) - r, [&](auto n) { mix<n()>(r, first, count); });
      }
    }
    for (int r = 0; r < rows; ++r) {
      const float inverse = 1 / q.total[r / kLanes][r % kLanes];
      float* to = op_.result[first_row + r] + head * dim;
      for (int d = 0; d < dim; d += kLanes) store_first(to + d, dim - d, load(q.result[r] + d) * inverse);
    }
  }

  LS_NOINLINE void score(int first, int count, Floats* top) const {
    Queries& q = queries_;
    const Element* key = keys_ + first * dim_;
    const float* scales = key_scales_ + first;
    const auto* end = q.words + dim_ / kWord;
    Floats largest[2] = {splat(-kInfinity), splat(-kInfinity)};
    for (int k = 0; k < count; k += kKeyTile) {
      Tile<N, kKeyTile> tile;
      tile.clear();
      const auto* word = q.words;
      do {
        tile.template step<4>(key, *word, *word + kLanes);
        key += kKeyTile * kWord;
      } while (++word != end);
      LS_UNROLL
      for (int r = 0; r < kKeyTile; ++r) {
        const Floats a = tile.total(r, 0) * scales[k + r], b = tile.total(r, 1) * scales[k + r];
        q.exact[k + r][0] = a, q.exact[k + r][1] = b;
        largest[0] = max(largest[0], a), largest[1] = max(largest[1], b);
      }
    }
    top[0] = largest[0], top[1] = largest[1];
  }

  // Turns scores into weights.
  LS_NOINLINE void soften(int first, int count, int half, Floats top) const {
    Queries& q = queries_;
    const Floats scale = load(q.scale + half * kLanes), largest = max(q.largest[half], top * scale);
    const Floats shrink = exp2(q.largest[half] - largest), minus_largest = -largest;
    const float* value_scales = value_scales_ + first;
    Floats total{}, mass{};
    for (int k = 0; k < count; ++k) {
      const Floats odds = exp2(fma(q.exact[k][half], scale, minus_largest)), weight = odds * value_scales[k];
      q.exact[k][half] = weight;
      total += odds, mass += weight;
    }
    if (count % kWord) q.exact[count][half] = Floats{};
    // Weights that add up to no more than 2^15 cannot overflow a sum, whatever the values.
    const Floats unit = kWord == 1 ? splat(1) : max(splat(1e-37f), mass * (1.0f / 32600)), inverse = 1.0f / unit;
    for (int k = 0; k < count; k += kWord) {
      Words words{};
      LS_UNROLL
      for (int i = 0; i < kWord; ++i) words = with_element(i, words, q.exact[k + i][half] * inverse);
      q.weights[k / kWord][half] = words;
    }
    q.largest[half] = largest, q.total[half] = fma(q.total[half], shrink, total);
    store(q.weight_scale + half * kLanes, unit), store(q.shrink + half * kLanes, shrink);
  }

  // Adds the weighted values to the results of kRows queries.
  template <int kRows>
  LS_NOINLINE void mix(int first_query, int first, int count) const {
    Queries& q = queries_;
    const int step = value_dim_ * kWord;
    const char* weights = reinterpret_cast<const char*>(q.weights) + 4 * first_query;
    const char* end = weights + ceil_div(count, kWord) * kStepBytes;
    for (int d = 0; d < dim_; d += kPair) {
      Tile<N, kRows> tile;
      tile.clear();
      const Element* value = values_ + first * value_dim_ + d * kWord;
      const char* weight = weights;
      do {
        tile.template step<4>(weight, value, value + kLanes * kWord);
        value += step;
      } while ((weight += kStepBytes) != end);
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats scale = splat(q.weight_scale[first_query + r]), shrink = splat(q.shrink[first_query + r]);
        float* result = q.result[first_query + r] + d;
        store(result, fma(tile.total(r, 0), scale, load(result) * shrink));
        store(result + kLanes, fma(tile.total(r, 1), scale, load(result + kLanes) * shrink));
      }
    }
  }

  const Op& op_;
  const Span span_;
  const int head_, dim_, value_dim_;
  const Rows turns_;
  Queries& queries_;
  Element *const values_, *const keys_;
  float *const key_scales_, *const value_scales_;
};

template <class N>
void attend_spans_in(Pool& pool, const Op& op, const std::vector<Span>& spans, Rows turns) {
  const Attention& layer = op.attention;
  int longest = 0;
  for (const Span& span : spans) longest = std::max(longest, span.count);
  if (!longest) return;
  pool.reserve_scratch(BidirectionalTask<N>::scratch_bytes(layer.head_dim, longest));
  // Each part rounds the keys and values again, so a head is cut only if threads would otherwise be idle.
  const int heads = static_cast<int>(spans.size()) * layer.kv_heads;
  const int parts = std::min(ceil_div(longest, 128), ceil_div(4 * (pool.threads() - 1) + 1, heads));
  pool.run(heads * parts, [&](int task, int thread) {
    const int head = task / parts;
    BidirectionalTask<N>(op, spans[head / layer.kv_heads], head % layer.kv_heads, turns, pool.scratch(thread))
        .run(task % parts, parts);
  });
}

void attend_spans(Pool& pool, const Op& op, const std::vector<Span>& spans, Rows turns) {
  with_stored(op.attention.kv_format, [&](auto n, auto) { attend_spans_in<decltype(n)>(pool, op, spans, turns); });
}

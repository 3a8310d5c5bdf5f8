// Causal attention over paged KV, the same code for a prompt and for one new token.
//
// A task takes the queries of a group of tokens through the blocks of one KV head, with a running softmax. A score is
// summed over the head's elements in order, and a result over positions in order. Blocks lie at fixed positions, and a
// position that a query may not see adds an exact zero. So a query's bits do not depend on what it is tiled with.

// Turns a product of a query and a key into a score, in powers of 2.
float score_scale(const Attention& layer, int position) {
  const auto [strength, period, offset] = layer.query_scaling;
  const float scale = kLog2E * layer.scale;
  return strength == 0 ? scale : scale * (1 + strength * std::log1p(static_cast<float>((position + offset) / period)));
}

// It computes in N, from KV that is stored as Stored.
template <class N, class Stored>
class AttentionTask {
  using Element = typename N::Element;
  static constexpr int kWord = N::kPerWord;
  static constexpr bool kWidened = !std::is_same_v<N, Stored>;

  struct Query {
    Element q[kMaxHeadDim];
    float result[kMaxHeadDim];  // Still to be divided by the total.
    Floats total;               // Of 2^(score - largest), spread over the lanes.
    float largest;              // Of the scores so far.
    float scale;                // Turns a product with `q` into a score, in powers of 2.
    float uncapped_scale;       // With a cap, this one does that, and `scale` is 1.
    int oldest, position;       // The first and the last that it sees.
  };

  // What one query makes of one block.
  struct alignas(kCacheLine) Weights {
    float exact[kBlock];  // First the products with the keys, then what each stored value is to be multiplied by.
    Element rounded[kBlock];
    float scale;   // Of `rounded`.
    float shrink;  // Brings the result so far to the new largest score.
  };

  struct Strip {
    const char* data;
    ptrdiff_t ahead;  // From here to a strip that will be read later, and is fetched meanwhile.
  };

 public:
  static size_t block_bytes(int dim) { return kBlockStrips * HeadKv<N>(nullptr, dim).strip_bytes(); }
  static size_t scratch_bytes(int dim, int queries) { return 2 * block_bytes(dim) + queries * sizeof(Query); }

  AttentionTask(const Op& op, const AttentionPlan& plan, int head, char* scratch)
      : op_(op),
        plan_(plan),
        head_(head),
        dim_(op.attention.head_dim),
        fan_(op.attention.heads / op.attention.kv_heads),
        kv_(op.attention, head),
        gathered_(scratch, dim_),
        widened_(scratch + block_bytes(dim_), dim_),
        queries_(reinterpret_cast<Query*>(scratch + 2 * block_bytes(dim_))) {}

  void run(const Group& group, Rows turns) {
    const Token* tokens = &plan_.tokens[group.first_token];
    for (int t = 0, width = fan_ * dim_; t < group.token_count; ++t) {
      prefetch(op_.input[tokens[t].input_row] + head_ * width, width * sizeof(float));
      prefetch_to_write(op_.result[tokens[t].result_row] + head_ * width, width * sizeof(float));
    }
    for (int t = 0; t < group.token_count; ++t) begin(tokens[t], turns, queries_ + t * fan_);
    for (int v = 0; v < group.visit_count; ++v) {
      const Visit& visit = plan_.visits[group.first_visit + v];
      read(visit, queries_ + (visit.first_token - group.first_token) * fan_);
    }
    for (int t = 0; t < group.token_count; ++t) finish(tokens[t], queries_ + t * fan_);
  }

 private:
  void begin(const Token& token, Rows turns, Query* queries) const {
    const float scale = score_scale(op_.attention, token.position);
    for (int i = 0; i < fan_; ++i) {
      Query& query = queries[i];
      const float* q = op_.input[token.input_row] + (head_ * fan_ + i) * dim_;
      query.scale = scale * turn_head<N>(q, op_.attention, op_.attention.q_norm, turns[token.input_row], query.q);
      std::fill_n(query.result, round_up(dim_, kPair), 0.0f);
      query.largest = -kInfinity;
      query.total = Floats{};
      if (const float* sinks = op_.attention.sinks)
        query.largest = sinks[head_ * fan_ + i] * kLog2E, query.total[0] = 1;
      if (op_.attention.cap != 0) query.uncapped_scale = std::exchange(query.scale, 1.0f);
      query.oldest = plan_.oldest(token), query.position = token.last_seen;
    }
  }

  void finish(const Token& token, const Query* queries) const {
    const Attention& layer = op_.attention;
    const float* gates = op_.input[token.input_row] + (layer.heads + 2 * layer.kv_heads * layer.stores) * dim_;
    for (int i = 0; i < fan_; ++i) {
      const Floats inverse = queries[i].oldest > token.position ? Floats{} : 1.0f / sum_lanes(queries[i].total);
      for (int d = 0, at = (head_ * fan_ + i) * dim_; d < dim_; d += kLanes, at += kLanes) {
        Floats y = load(queries[i].result + d) * inverse;
        if (layer.gated) y = times_sigmoid(y, load_first(gates + at, dim_ - d));
        store_first(op_.result[token.result_row] + at, dim_ - d, y);
      }
    }
  }

  void read(const Visit& visit, Query* queries) {
    const int strips = ceil_div(visit.length, kStrip);
    ptrdiff_t ahead[kBlockStrips];
    for (int s = 0; s < strips; ++s) {
      const int index = plan_.strips[visit.first_strip + s];
      const char* data = index == AttentionPlan::kScattered ? gather(visit, s) : kv_.strip(index);
      const char* later = planned_strip(visit.first_strip + s + kBlockStrips);
      strips_[s].data = kWidened ? widen(data, later, s) : data;
      ahead[s] = kWidened ? 0 : later - data;
      prefetch(later + kv_.scales_offset()), prefetch(later + kv_.scales_offset() + kCacheLine);
      const float* scales = reinterpret_cast<const float*>(data + kv_.scales_offset());
      std::memcpy(key_scales_ + s * kStrip, scales, kStrip * sizeof(float));
      std::memcpy(value_scales_ + s * kStrip, scales + kStrip, kStrip * sizeof(float));
    }
    // A pair of vectors may span two strips. Scores from a strip that is not there are masked.
    if (strips % 2) strips_[strips] = {strips_[strips - 1].data, 0};

    const int count = visit.token_count * fan_, tiles = ceil_div(count, N::kTileRows);
    for (int tile = 0; tile < tiles; ++tile) {
      // The tiles share the fetching out among them.
      for (int s = 0; s < strips; ++s) strips_[s].ahead = s * tiles / kBlockStrips == tile ? ahead[s] : 0;
      const int rows = count / tiles + (tile < count % tiles);
      attend_tile(queries, rows, visit.position);
      queries += rows;
    }
  }

  // Past the end of the plan comes its start again, for the next head.
  const char* planned_strip(int at) const {
    const int count = static_cast<int>(plan_.strips.size());
    const int head = std::min(head_ + at / count, op_.attention.kv_heads - 1);
    return HeadKv<Stored>(op_.attention, head).strip(std::max(0, plan_.strips[at % count]));
  }

  const char* gather(const Visit& visit, int strip) const {
    const Token& token = plan_.tokens[visit.first_token + visit.token_count - 1];
    for (int i = strip * kStrip; i < std::min(visit.length, (strip + 1) * kStrip); ++i) {
      kv_.copy(kv_.cell(token.place(visit.position + i)), gathered_.cell(i));
    }
    return gathered_.strip(strip);
  }

  const char* widen(const char* data, const char* later, int strip) const {
    int16_t* to = reinterpret_cast<int16_t*>(widened_.strip(strip));
    for (int line = 0, end = kv_.scales_offset(); line < end; line += kCacheLine) {
      prefetch(later + line);
      LS_UNROLL
      for (int i = 0; i < kCacheLine; i += kLanes) Float8::widen(data + line + i, to + line + i);
    }
    return widened_.strip(strip);
  }

  void attend_tile(Query* queries, int rows, int position) const {
    // The last query sees the furthest. What no query sees may never have been written.
    const int length = std::min(kBlock, queries[rows - 1].position + 1 - position);
    int skipped = kBlock;
    bool masked = queries[0].position + 1 - position < kBlock;
    for (int r = 0; r < rows; ++r) {
      skipped = std::min(skipped, std::max(0, queries[r].oldest - position));
      masked |= queries[r].oldest > position;
    }
    Weights weights[N::kTileRows];
    with_rows<N::kTileRows>(rows, [&](auto n) { score<n()>(queries, length, weights); });
    if (op_.attention.cap != 0) cap(queries, rows, length, weights);
    if (masked) {
      soften<true>(queries, rows, position, length, weights);
    } else {
      soften<false>(queries, rows, position, kBlock, weights);
    }
    with_rows<N::kTileRows>(rows, [&](auto n) { mix<n()>(queries, skipped / kWord * kWord, length, weights); });
  }

  template <int kRows>
  LS_NOINLINE void score(const Query* queries, int length, Weights* weights) const {
    for (int first = 0; first < length; first += kPair) {
      const Strip low = strips_[first / kStrip], high = strips_[(first + kLanes) / kStrip];
      const char *a = low.data + first % kStrip * 4, *b = high.data + (first + kLanes) % kStrip * 4;
      Tile<N, kRows> tile;
      tile.clear();
      const Element *q = queries->q, *end = q + dim_;
      do {
        prefetch(a + low.ahead);
        if (kPair > kStrip) prefetch(b + high.ahead);
        tile.template step<sizeof(Query)>(q, a, b);
        a += kStrip * 4, b += kStrip * 4;
      } while ((q += kWord) != end);
      const Floats scales[2] = {load(key_scales_ + first), load(key_scales_ + first + kLanes)};
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        store(weights[r].exact + first, tile.total(r, 0) * scales[0]);
        store(weights[r].exact + first + kLanes, tile.total(r, 1) * scales[1]);
      }
    }
  }

  LS_NOINLINE void cap(const Query* queries, int rows, int length, Weights* weights) const {
    const float limit = op_.attention.cap * kLog2E;
    for (int r = 0; r < rows; ++r) {
      float* scores = weights[r].exact;
      const float scale = queries[r].uncapped_scale;
      for (int i = 0; i < length; i += kLanes) store(scores + i, capped(load(scores + i) * scale, limit));
    }
  }

  // Turns scores into weights. Each stage waits long on the one before, so all rows go through one stage at a time.
  template <bool kMasked>
  LS_NOINLINE void soften(Query* queries, int rows, int position, int length, Weights* weights) const {
    const int end = kMasked ? length : kBlock;
    const auto seen = [=](int row, int first, Floats visible, float hidden) LS_INLINE_LAMBDA {
      if constexpr (!kMasked) return visible;
      const Query& query = queries[row];
      const Words after_oldest = Words(lane_numbers() + (position + first - query.oldest));
      return after_oldest <= uint32_t(query.position - query.oldest) ? visible : splat(hidden);
    };
    alignas(kCacheLine) float gaps[round_up(N::kTileRows, kLanes)] = {};
    for (int r = 0; r < rows; ++r) {
      Floats top = splat(-kInfinity);
      LS_UNROLL
      for (int i = 0; i < end; i += kLanes) top = max(top, seen(r, i, load(weights[r].exact + i), -kInfinity));
      const float largest = std::max(queries[r].largest, max_lanes(top)[0] * queries[r].scale);
      gaps[r] = queries[r].largest - largest;
      queries[r].largest = largest;
    }
    for (int r = 0; r < rows; r += kLanes) store(gaps + r, exp2(load(gaps + r)));
    for (int r = 0; r < rows; ++r) {
      const Floats scale = splat(queries[r].scale), minus_largest = splat(-queries[r].largest);
      Floats total{}, mass{};
      LS_UNROLL
      for (int i = 0; i < end; i += kLanes) {
        const Floats odds = exp2(fma(load(weights[r].exact + i), scale, minus_largest));
        const Floats weight = seen(r, i, odds * load(value_scales_ + i), 0);
        store(weights[r].exact + i, weight);
        total += seen(r, i, odds, 0), mass += weight;
      }
      weights[r].shrink = gaps[r];
      queries[r].total = fma(queries[r].total, splat(gaps[r]), total);
      // Weights that add up to no more than 2^15 cannot overflow a sum, whatever the values.
      weights[r].scale = std::is_same_v<N, Int16> ? std::max(sum_lanes(mass)[0] * (1.0f / 32700), 1e-37f) : 1;
    }
    for (int r = 0; r < rows; ++r) round_group<N>(weights[r].exact, end, weights[r].scale, weights[r].rounded);
  }

  // Adds the weighted values to each result. Lanes past the head's end gather rubbish, unused.
  template <int kRows>
  LS_NOINLINE void mix(Query* queries, int start, int length, const Weights* weights) const {
    const int step_bytes = dim_ * 4;
    for (int d = 0; d < dim_; d += kPair) {
      Tile<N, kRows> tile;
      tile.clear();
      for (int first = start, last; first < length; first = last) {
        last = std::min(length, (first / kStrip + 1) * kStrip);
        const Strip strip = strips_[first / kStrip];
        const char* value = strip.data + widened_.values_offset() + first % kStrip / kWord * step_bytes + d * 4;
        const Element *weight = weights->rounded + first, *end = weights->rounded + last;
        do {
          prefetch(value + strip.ahead);
          if (sizeof(Words) == kCacheLine) prefetch(value + strip.ahead + kCacheLine);
          tile.template step<sizeof(Weights)>(weight, value, value + sizeof(Words));
          value += step_bytes;
        } while ((weight += kWord) < end);
      }
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Floats scale = splat(weights[r].scale), shrink = splat(weights[r].shrink);
        float* result = queries[r].result + d;
        store(result, fma(tile.total(r, 0), scale, load(result) * shrink));
        store(result + kLanes, fma(tile.total(r, 1), scale, load(result + kLanes) * shrink));
      }
    }
  }

  const Op& op_;
  const AttentionPlan& plan_;
  const int head_, dim_, fan_;  // fan_ query heads share the KV head.
  const HeadKv<Stored> kv_, gathered_;
  const HeadKv<N> widened_;
  Query* const queries_;

  // Of the block being read.
  Strip strips_[kBlockStrips];
  alignas(kCacheLine) float key_scales_[kBlock] = {}, value_scales_[kBlock] = {};
};

template <class N, class Stored>
void attend_in(Pool& pool, const Op& op, const AttentionPlan& plan, Rows turns) {
  using Task = AttentionTask<N, Stored>;
  const Attention& layer = op.attention;
  int tokens = 0;
  for (const Group& group : plan.groups) tokens = std::max(tokens, group.token_count);
  pool.reserve_scratch(Task::scratch_bytes(layer.head_dim, tokens * (layer.heads / layer.kv_heads)));
  const int groups = static_cast<int>(plan.groups.size());
  pool.run(layer.kv_heads * groups, [&](int task, int thread) {
    Task(op, plan, task / groups, pool.scratch(thread)).run(plan.groups[task % groups], turns);
  });
}

void attend(Pool& pool, const Op& op, const AttentionPlan& plan, Rows turns) {
  with_stored(op.attention.kv_format,
              [&](auto n, auto stored) { attend_in<decltype(n), decltype(stored)>(pool, op, plan, turns); });
}

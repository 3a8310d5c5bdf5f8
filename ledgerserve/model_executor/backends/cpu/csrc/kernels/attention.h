// Causal attention over paged KV, the same code for a prompt and for one new token.
//
// A task takes the queries of a group of tokens through the blocks of one KV head, with a running softmax. A score is
// summed over the head's elements in order, and a result over positions in order. Blocks lie at fixed positions, and a
// position that a query may not see adds an exact zero. So a query's bits do not depend on what it is tiled with.

struct Query {
  float q[kMaxHeadDim];
  float result[kMaxHeadDim];  // Still to be divided by the total.
  Floats largest;             // Of the scores so far, in every lane.
  Floats total;               // Of exp(score - largest), spread over the lanes.
  int position;
};

// Fetches strips that are further on in the plan, a line of each in turn. See Prefetcher for why.
struct StripPrefetcher {
  const char* const* strips;
  int count, step;
  int index = 0, offset = 0;

  LS_INLINE void fetch() {
    __builtin_prefetch(strips[index] + offset);
    if (++index == count) index = 0, offset += step;
  }
};

template <class Element>
class AttentionTask {
  using Weights = float[kBlock];  // First a query's scores, then their exponentials.

  // Taller tiles work so long on each line that the processor's own prefetching keeps up.
  static constexpr int kMaxPrefetchingRows = 8;

 public:
  // Values are read in whole pairs of vectors, so up to that far past the last strip. The pool allows for it too.
  static size_t gather_bytes(int dim) { return round_up((2 * kBlock * dim + kPair) * sizeof(Element), kCacheLine); }

  AttentionTask(const Op& op, const AttentionPlan& plan, int head, char* scratch)
      : op_(op),
        plan_(plan),
        head_(head),
        dim_(op.attention.head_dim),
        fan_(op.attention.heads / op.attention.kv_heads),
        kv_(op.attention, head),
        gathered_(reinterpret_cast<Element*>(scratch), dim_),
        queries_(reinterpret_cast<Query*>(scratch + gather_bytes(dim_))) {}

  void run(const Group& group, Rows turns) {
    const Token* tokens = &plan_.tokens[group.first_token];
    for (int t = 0; t < group.token_count; ++t) begin(tokens[t], turns, queries_ + t * fan_);
    for (int v = 0; v < group.visit_count; ++v) {
      const Visit& visit = plan_.visits[group.first_visit + v];
      read(visit, queries_ + (visit.first_token - group.first_token) * fan_);
    }
    for (int t = 0; t < group.token_count; ++t) finish(tokens[t], queries_ + t * fan_);
  }

 private:
  void begin(const Token& token, Rows turns, Query* queries) const {
    const float scale = 1 / std::sqrt(static_cast<float>(dim_));
    for (int i = 0; i < fan_; ++i) {
      Query& query = queries[i];
      const float* q = op_.input[token.input_row] + (head_ * fan_ + i) * dim_;
      turn_head(q, dim_, op_.attention.q_norm, turns[token.input_row], scale, query.q);
      std::fill_n(query.result, round_up(dim_, kPair), 0.0f);
      query.largest = splat(-kInfinity);
      query.total = Floats{};
      query.position = token.position;
    }
  }

  void finish(const Token& token, const Query* queries) const {
    for (int i = 0; i < fan_; ++i) {
      const Floats inverse = 1.0f / sum_lanes(queries[i].total);
      float* to = op_.result[token.result_row] + (head_ * fan_ + i) * dim_;
      for (int d = 0; d < dim_; d += kLanes) store_first(to + d, dim_ - d, load(queries[i].result + d) * inverse);
    }
  }

  void read(const Visit& visit, Query* queries) {
    const int strips = ceil_div(visit.length, kStrip);
    const char* upcoming[kBlockStrips];
    for (int s = 0; s < strips; ++s) {
      const int index = plan_.strips[visit.first_strip + s];
      strips_[s] = index == AttentionPlan::kScattered ? gather(visit, s) : kv_.strip(index);
      upcoming[s] = planned_strip(visit.first_strip + s + kBlockStrips);
    }
    // A pair of vectors may span two strips. Scores from a strip that is not there are masked.
    if (strips % 2) strips_[strips] = strips_[strips - 1];

    const int count = visit.token_count * fan_, tiles = ceil_div(count, kTileRows);
    StripPrefetcher ahead{upcoming, strips, static_cast<int>(kPair * sizeof(Element)) / tiles};
    for (int tile = 0; tile < tiles; ++tile) {
      const int rows = count / tiles + (tile < count % tiles);
      attend_tile<kTileRows>(queries, rows, visit.position, ahead);
      queries += rows;
    }
  }

  // Past the end of the plan comes its start again, for the next head.
  const char* planned_strip(int at) const {
    const int count = static_cast<int>(plan_.strips.size());
    const int head = std::min(head_ + at / count, op_.attention.kv_heads - 1);
    const HeadKv<Element> kv(op_.attention, head);
    return reinterpret_cast<const char*>(kv.strip(std::max(0, plan_.strips[at % count])));
  }

  const Element* gather(const Visit& visit, int strip) const {
    const Token& token = plan_.tokens[visit.first_token + visit.token_count - 1];
    for (int i = strip * kStrip; i < std::min(visit.length, (strip + 1) * kStrip); ++i) {
      const int64_t place = token.place(visit.position + i);
      const Element* from = kv_.key(place);
      Element* to = gathered_.key(i);
      for (int d = 0; d < dim_; ++d) to[d * kStrip] = from[d * kStrip];
      std::copy_n(kv_.value(place), dim_, gathered_.value(i));
    }
    return gathered_.strip(strip);
  }

  template <int kRows>
  LS_NOINLINE void attend_tile(Query* queries, int rows, int position, StripPrefetcher& shared) const {
    if constexpr (kRows > 1) {
      if (rows < kRows) return attend_tile<kRows - 1>(queries, rows, position, shared);
    }
    // The last query sees the most. What lies beyond may never have been written.
    const int length = std::min(kBlock, queries[kRows - 1].position + 1 - position);
    alignas(kCacheLine) Weights weights[kRows];
    StripPrefetcher ahead = shared;
    for (int i = 0; i < length; i += kPair) score<kRows>(queries, i, weights, ahead);
    soften(queries, kRows, position, length, weights);
    for (int d = 0; d < dim_; d += kPair) mix<kRows>(queries, d, length, weights, ahead);
    shared = ahead;
  }

  // Scores a pair of vectors of positions.
  template <int kRows>
  LS_INLINE void score(const Query* queries, int first, Weights* weights, StripPrefetcher& ahead) const {
    const Element* keys[2] = {strips_[first / kStrip] + first % kStrip,
                              strips_[(first + kLanes) / kStrip] + (first + kLanes) % kStrip};
    Sums<kRows> sums;
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = Floats{};
    for (int64_t d = 0; d < dim_; ++d) {
      if (kRows <= kMaxPrefetchingRows) ahead.fetch();
      const Floats a = load_kv(keys[0] + d * kStrip), b = load_kv(keys[1] + d * kStrip);
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) add_product(sums[r], queries[r].q[d], a, b);
    }
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) store(weights[r] + first, sums[r][0]), store(weights[r] + first + kLanes, sums[r][1]);
  }

  // Turns scores into weights, and brings what each query has so far to its new largest score.
  LS_NOINLINE void soften(Query* queries, int rows, int position, int length, Weights* weights) const {
    Floats largest[kTileRows];
    for (int r = 0; r < rows; ++r) {
      const int seen = queries[r].position + 1 - position;
      for (int i = seen / kLanes * kLanes; i < round_up(length, kLanes); i += kLanes) {
        store(weights[r] + i, lane_numbers() + i < seen ? load(weights[r] + i) : splat(-kInfinity));
      }
      Floats top = queries[r].largest;
      for (int i = 0; i < length; i += kLanes) top = max(top, load(weights[r] + i));
      largest[r] = max_lanes(top);
    }
    for (int r = 0; r < rows; ++r) {
      Query& query = queries[r];
      const Floats top = largest[r], shrink = exp(query.largest - top);
      Floats total = query.total * shrink;
      for (int i = 0; i < length; i += kLanes) {
        const Floats weight = exp(load(weights[r] + i) - top);
        store(weights[r] + i, weight);
        total += weight;
      }
      for (int d = 0, dim = dim_; d < dim; d += kLanes) store(query.result + d, load(query.result + d) * shrink);
      query.largest = top;
      query.total = total;
    }
  }

  // Adds the weighted values to a pair of vectors of each result. Lanes past the head's end gather rubbish, unused.
  template <int kRows>
  LS_INLINE void mix(Query* queries, int d, int length, const Weights* weights, StripPrefetcher& ahead) const {
    Sums<kRows> sums;
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      sums[r][0] = load(queries[r].result + d), sums[r][1] = load(queries[r].result + d + kLanes);
    }
    for (int first = 0; first < length; first += kStrip) {
      const Element* value = strips_[first / kStrip] + kStrip * dim_ + d;
      for (int64_t i = first, end = std::min(length, first + kStrip); i < end; ++i, value += dim_) {
        if (kRows <= kMaxPrefetchingRows) ahead.fetch();
        const Floats a = load_kv(value), b = load_kv(value + kLanes);
        LS_UNROLL
        for (int r = 0; r < kRows; ++r) add_product(sums[r], weights[r][i], a, b);
      }
    }
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      store(queries[r].result + d, sums[r][0]), store(queries[r].result + d + kLanes, sums[r][1]);
    }
  }

  const Op& op_;
  const AttentionPlan& plan_;
  const int head_, dim_, fan_;  // fan_ query heads share the KV head.
  const HeadKv<Element> kv_, gathered_;
  Query* const queries_;
  const Element* strips_[kBlockStrips];  // Of the block being read.
};

template <class Element>
void attend_as(Pool& pool, const Op& op, const AttentionPlan& plan, Rows turns) {
  const Attention& layer = op.attention;
  int tokens = 0;
  for (const Group& group : plan.groups) tokens = std::max(tokens, group.token_count);
  pool.reserve_scratch(AttentionTask<Element>::gather_bytes(layer.head_dim) +
                       sizeof(Query) * tokens * (layer.heads / layer.kv_heads));
  const int groups = static_cast<int>(plan.groups.size());
  pool.run(layer.kv_heads * groups, [&](int task, int thread) {
    AttentionTask<Element>(op, plan, task / groups, pool.scratch(thread)).run(plan.groups[task % groups], turns);
  });
}

void attend(Pool& pool, const Op& op, const AttentionPlan& plan, Rows turns) {
  (op.attention.kv_format == Format::kFloat32 ? attend_as<float> : attend_as<uint16_t>)(pool, op, plan, turns);
}

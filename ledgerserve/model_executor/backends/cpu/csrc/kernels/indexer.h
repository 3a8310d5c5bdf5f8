// Chooses the positions that sparse attention reads. A task is one token, so no other token has a part in its choice.

template <class Stored>
void store_index_key(const Op& op, const Token& token, Rows turns) {
  const Attention& layer = op.attention;
  const int dim = layer.head_dim;
  const float* key = op.keys[token.input_row];
  const float mean = std::accumulate(key, key + dim, 0.0f) / dim;
  alignas(kCacheLine) float normed[kMaxHeadDim];
  for (int d = 0; d < dim; ++d) normed[d] = key[d] - mean;
  NormedRow(normed, dim, layer.k_norm).read(0, dim, normed);
  for (int d = 0; d < dim; ++d) normed[d] += op.latent.norm_bias[d];
  alignas(kCacheLine) typename Stored::Element rounded[kMaxHeadDim];
  const float scale = turn_head<Stored>(normed, layer, Norm{}, turns[token.input_row], rounded);
  KeyRows<Stored>{layer.kv, dim}.put(token, rounded, scale);
}

template <class N, class Stored>
class Indexer {
 public:
  Indexer(const Op& op, Rows turns) : op_(op), layer_(op.attention), turns_(turns), dim_(layer_.head_dim) {}

  size_t scratch_bytes(int positions) const { return scores_offset() + positions * (sizeof(float) + sizeof(int32_t)); }

  void choose(const Token& token, char* scratch) const {
    const Seen seen(token, layer_);
    const int budget = op_.latent.budget;
    int32_t* chosen = reinterpret_cast<int32_t*>(op_.result[token.result_row]);
    if (seen.count <= budget) return std::iota(chosen, chosen + seen.count, seen.oldest);
    float* scores = reinterpret_cast<float*>(scratch + scores_offset());
    int32_t* order = reinterpret_cast<int32_t*>(scores + seen.count);
    score(seen, scratch, scores);
    std::iota(order, order + seen.count, 0);
    order_by_logit(scores, order, budget, seen.count);
    std::sort(order, order + budget);
    for (int i = 0; i < budget; ++i) chosen[i] = seen.oldest + order[i];
  }

 private:
  size_t widened_offset() const { return ceil_div(layer_.heads, kPair) * QueryPanel<N>::bytes(dim_); }
  size_t scores_offset() const { return widened_offset() + KeyBlock::widened_bytes(dim_); }
  QueryPanel<N> panel_of(int head, char* scratch) const {
    return {scratch + head / kPair * QueryPanel<N>::bytes(dim_), dim_};
  }

  void score(const Seen& seen, char* scratch, float* scores) const {
    const int row = seen.token.input_row, heads = layer_.heads;
    panel_of(heads - 1, scratch).clear();
    for (int head = 0; head < heads; ++head) {
      alignas(kCacheLine) typename N::Element rounded[kMaxHeadDim];
      const float scale = turn_head<N>(op_.input[row] + head * dim_, layer_, Norm{}, turns_[row], rounded);
      panel_of(head, scratch).put(head % kPair, rounded, scale);
    }
    KeyBlock keys;
    for (int first = 0; first < seen.count; first += kBlock) {
      keys.find(KeyRows<Stored>{layer_.kv, dim_}, seen, first, scratch + widened_offset());
      Floats products[kBlock][2], sums[kBlock] = {};
      for (int head = 0; head < heads; head += kLanes) {
        if (head % kPair == 0) panel_of(head, scratch).multiply(keys, heads - head, products, false);
        const Floats weights = load_first(op_.keys[row] + dim_ + head, heads - head);
        const int v = head % kPair / kLanes;
        for (int k = 0; k < keys.count; ++k) sums[k] = fma(max(products[k][v], Floats{}), weights, sums[k]);
      }
      for (int k = 0; k < keys.count; ++k) {
        const float sum = sum_lanes(sums[k])[0];
        scores[first + k] = sum == sum ? sum : kInfinity;  // Sorting needs an order, which NaN has not.
      }
    }
  }

  const Op& op_;
  const Attention& layer_;
  const Rows turns_;
  const int dim_;
};

void choose_positions(Pool& pool, const Op& op, const std::vector<Token>& tokens, Rows turns) {
  with_stored(op.attention.kv_format, [&](auto n, auto stored) {
    using Stored = decltype(stored);
    const Indexer<decltype(n), Stored> indexer(op, turns);
    const int rows = static_cast<int>(tokens.size());
    for_each_row(pool, rows, [&](int row) { store_index_key<Stored>(op, tokens[row], turns); });
    int positions = 0;
    for (const Token& token : tokens) positions = std::max(positions, token.position + 1);
    // In steps, or a growing sequence would take new memory for each token.
    pool.reserve_scratch(indexer.scratch_bytes(round_up(positions, 1 << 14)));
    pool.run(rows, [&](int row, int thread) { indexer.choose(tokens[row], pool.scratch(thread)); });
  });
}

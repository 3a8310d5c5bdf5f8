// Latent attention, the same code for a prompt and for one new token.
//
// Each head's query is multiplied into the space of the stored vectors, attends to them, and its result is multiplied
// out again. A block's softmax depends on that block alone, and blocks are folded into the result in order. So a
// query's bits depend neither on the other lanes, nor on whether its blocks are shared among threads.

template <class N, class Stored>
class LatentAttention {
  using Element = typename N::Element;
  static constexpr int kWord = N::kPerWord;
  static constexpr float kNoScore = -1e30f;  // Finite, so that the difference of two is 0.
  static constexpr int kBandRows = 96;       // Of one head's product.

  // Up to kPair queries that see the same positions, or the first so many of them. Queries count by token, then head.
  struct Panel {
    int first, count;
    int blocks, first_block;  // The second counts those of the panels before it.
  };

  // A panel's softmax over some blocks. Its queries' weighted sums follow it, still to be divided by the totals.
  struct alignas(kCacheLine) Sums {
    float largest[kPair], total[kPair];
  };

  // What the sums so far, and those of a further block, are multiplied by when they are added.
  struct Shares {
    Floats old, added;

    static LS_INLINE Shares fold(Floats& largest, Floats& total, Floats block_largest, Floats block_total) {
      const Floats raised = max(largest, block_largest);
      const Shares shares{exp2(largest - raised), exp2(block_largest - raised)};
      largest = raised, total = shares.mix(total, block_total);
      return shares;
    }

    LS_INLINE Floats mix(Floats so_far, Floats of_block) const { return fma(of_block, added, so_far * old); }
  };

  // What a panel makes of one block.
  struct Weights {
    Floats words[kBlock][2];  // First the scores. Then, for each word of keys, what their vectors are multiplied by.
    float step[kPair], old[kPair], added[kPair];  // The scale of `words`, and the Shares.
  };

 public:
  LatentAttention(Pool& pool, const Op& op, const std::vector<Token>& tokens, Rows turns)
      : pool_(pool),
        op_(op),
        layer_(op.attention),
        latent_(op.latent),
        tokens_(tokens),
        turns_(turns),
        rows_(static_cast<int>(tokens.size())),
        rank_(latent_.absorb.outputs),
        width_(round_up(rank_, 32)) {
    const int stride = width_ + round_up(std::max(latent_.absorb.inputs, latent_.expand.outputs), 32) + 16;
    slots_ = {reinterpret_cast<float*>(pool.outer_scratch(sizeof(float) * stride * rows_ * layer_.heads)), stride};
  }

  void run() {
    if (rows_ == 0) return;
    const int plain = latent_.absorb.inputs, values = latent_.expand.outputs;
    for_each_head(latent_.absorb, [&](Pool& pool, Op& product, int head, int first, int end, const Matrix* next) {
      product.input = slots(first, head, width_), product.result = slots(first, head, 0);
      for (int row = first; row < end; ++row) std::copy_n(query(row, head), plain, product.input[row - first]);
      linear(pool, product, end - first, next);
    });
    attend();
    for_each_head(latent_.expand, [&](Pool& pool, Op& product, int head, int first, int end, const Matrix* next) {
      // Not straight into the result, where the padding would overwrite the next head's.
      product.input = slots(first, head, 0), product.result = slots(first, head, width_);
      linear(pool, product, end - first, next);
      for (int row = first; row < end; ++row) {
        std::copy_n(product.result[row - first], values, op_.result[tokens_[row].result_row] + head * values);
      }
    });
  }

 private:
  // Each head of each token has a slot: a vector like the stored ones, and then the other side of its products.
  Rows slots(int row, int head, int column) const {
    return {slots_[int64_t{head} * rows_ + row] + column, slots_.stride};
  }
  float* slot(int query) const { return slots(query / layer_.heads, query % layer_.heads, 0).data; }

  const float* query(int row, int head) const {
    return op_.input[tokens_[row].input_row] + head * (latent_.absorb.inputs + layer_.head_dim);
  }

  template <class Body>
  void for_each_head(const Matrix& stack, const Body& body) const {
    const size_t bytes = matrix_bytes(stack);
    const int bands = ceil_div(rows_, kBandRows);
    pool_.run_nested(layer_.heads * bands, [&](int task, int, Pool& pool) {
      const int head = task / bands, band = task % bands;
      Op product{};
      Matrix next = product.matrix = stack;
      product.matrix.data += head * bytes, next.data += (task + 1) / bands % layer_.heads * bytes;
      body(pool, product, head, cut(rows_, bands, band), cut(rows_, bands, band + 1), &next);
    });
  }

  Seen seen_by(int query) const {
    Seen seen(tokens_[query / layer_.heads], layer_);
    if (latent_.budget) {
      seen.count = std::min(seen.count, latent_.budget);
      seen.chosen = reinterpret_cast<const int32_t*>(op_.chosen[seen.token.input_row]);
    }
    return seen;
  }

  std::vector<Panel> make_panels() const {
    std::vector<Panel> panels;
    for (int row = 0, end = 0, blocks = 0; row < rows_; row = end) {
      for (++end; end < rows_ && !latent_.budget && tokens_[end].pages == tokens_[row].pages;) ++end;
      for (int first = row * layer_.heads; first < end * layer_.heads; first += kPair) {
        const int count = std::min(kPair, end * layer_.heads - first);
        panels.push_back({first, count, std::max(1, ceil_div(seen_by(first + count - 1).count, kBlock)), blocks});
        blocks += panels.back().blocks;
      }
    }
    return panels;
  }

  size_t sums_bytes() const { return sizeof(Sums) + sizeof(float) * kPair * width_; }
  float* vector_of(Sums* sums, int lane) const { return reinterpret_cast<float*>(sums + 1) + lane * width_; }

  void attend() const {
    const std::vector<Panel> panels = make_panels();
    const int count = static_cast<int>(panels.size());
    pool_.reserve_scratch(sums_bytes() + QueryPanel<N>::bytes(rank_) + QueryPanel<N>::bytes(layer_.head_dim) +
                          KeyBlock::widened_bytes(rank_) + KeyBlock::widened_bytes(layer_.head_dim) + kCacheLine);
    if (count < pool_.threads()) return attend_by_blocks(panels);
    pool_.run(count, [&](int task, int thread) {
      const Panel& panel = panels[task];
      Sums* sums = cleared(pool_.scratch(thread), panel);
      read(panel, 0, panel.blocks, pool_.scratch(thread) + sums_bytes(), [=](int) { return sums; });
      for (int lane = 0; lane < panel.count; ++lane) finish(panel, lane, vector_of(sums, lane), sums->total[lane]);
    });
  }

  // A few sequences would leave threads idle, so each block gets sums of its own, which are folded afterwards.
  void attend_by_blocks(const std::vector<Panel>& panels) const {
    const int count = static_cast<int>(panels.size()), parts = ceil_div(pool_.threads(), count);
    char* all = pool_.shared_scratch((panels.back().first_block + panels.back().blocks) * sums_bytes());
    const auto sums_at = [&](const Panel& panel, int block) {
      return all + (panel.first_block + block) * sums_bytes();
    };
    pool_.run(count * parts, [&](int task, int thread) {
      const Panel& panel = panels[task / parts];
      const int first = cut(panel.blocks, parts, task % parts), end = cut(panel.blocks, parts, task % parts + 1);
      if (first == end) return;
      read(panel, first, end, pool_.scratch(thread), [&](int block) { return cleared(sums_at(panel, block), panel); });
    });
    pool_.run(rows_ * layer_.heads, [&](int query, int) {
      const Panel* panel = panels.data();
      while (query >= panel->first + panel->count) ++panel;
      const int lane = query - panel->first;
      Sums* first = reinterpret_cast<Sums*>(sums_at(*panel, 0));
      Floats largest = splat(first->largest[lane]), total = splat(first->total[lane]);
      float* sum = vector_of(first, lane);
      for (int block = 1; block < panel->blocks; ++block) {
        Sums* sums = reinterpret_cast<Sums*>(sums_at(*panel, block));
        const Shares shares = Shares::fold(largest, total, splat(sums->largest[lane]), splat(sums->total[lane]));
        const float* added = vector_of(sums, lane);
        for (int d = 0, end = width_; d < end; d += kLanes) store(sum + d, shares.mix(load(sum + d), load(added + d)));
      }
      finish(*panel, lane, sum, total[0]);
    });
  }

  Sums* cleared(char* memory, const Panel& panel) const {
    Sums* sums = reinterpret_cast<Sums*>(memory);
    std::fill_n(sums->largest, kPair, kNoScore), std::fill_n(sums->total, kPair, 0.0f);
    std::memset(vector_of(sums, 0), 0, sizeof(float) * panel.count * width_);
    return sums;
  }

  // Folds each of these blocks into sums_for(block).
  template <class SumsFor>
  void read(const Panel& panel, int first_block, int end_block, char* scratch, const SumsFor& sums_for) const {
    const int turning = layer_.head_dim;
    const QueryPanel<N> absorbed(scratch, rank_), turned(scratch + QueryPanel<N>::bytes(rank_), turning);
    char* widened = scratch + QueryPanel<N>::bytes(rank_) + QueryPanel<N>::bytes(turning);
    if (panel.count % kLanes) absorbed.clear(), turned.clear();  // Whatever lay there could be slow to multiply.
    const KeyRows<Stored> stored_vectors{latent_.vectors, rank_}, stored_keys{layer_.kv, turning};
    const Seen seen = seen_by(panel.first + panel.count - 1);
    const auto fetch = [&](int block) {
      if (block == end_block) return;
      KeyBlock::fetch(stored_vectors, seen, block * kBlock), KeyBlock::fetch(stored_keys, seen, block * kBlock);
    };
    fetch(first_block);
    int32_t counts[kPair] = {};
    for (int lane = 0; lane < panel.count; ++lane) {
      if (lane + 1 < panel.count) prefetch(slot(panel.first + lane + 1), rank_ * sizeof(float));
      counts[lane] = seen_by(panel.first + lane).count;
      stage(panel.first + lane, lane, absorbed, turned);
    }
    KeyBlock vectors, keys;
    Weights weights;
    for (int block = first_block; block < end_block; ++block) {
      Sums* sums = sums_for(block);
      if (seen.count == 0) continue;
      vectors.find(stored_vectors, seen, block * kBlock, widened);
      keys.find(stored_keys, seen, block * kBlock, widened + KeyBlock::widened_bytes(rank_));
      absorbed.multiply(vectors, panel.count, weights.words, false);
      turned.multiply(keys, panel.count, weights.words, true);
      fetch(block + 1);
      for (int lane = 0; lane < panel.count; lane += kLanes) {
        soften(vectors, load<Ints>(counts + lane) - block * kBlock, lane, weights, *sums);
      }
      for (int d = 0, tiles = ceil_div(panel.count, N::kTileRows); d < rank_; d += kPair) {
        for (int tile = 0, lane = 0, rows; tile < tiles; ++tile, lane += rows) {
          rows = panel.count / tiles + (tile < panel.count % tiles);
          with_rows<N::kTileRows>(rows, [&](auto n) { mix<n()>(vectors, weights, lane, d, vector_of(sums, lane)); });
        }
      }
    }
  }

  void stage(int index, int lane, const QueryPanel<N>& absorbed, const QueryPanel<N>& turned) const {
    const int row = index / layer_.heads;
    const float scale = score_scale(layer_, tokens_[row].position);
    alignas(kCacheLine) Element rounded[kMaxHeadDim];
    const float step = N::scale(slot(index), rank_);
    round_group<N>(slot(index), rank_, step, rounded);
    absorbed.put(lane, rounded, step * scale);
    const float* turning = query(row, index % layer_.heads) + latent_.absorb.inputs;
    const float turned_step = turn_head<N>(turning, layer_, Norm{}, turns_[tokens_[row].input_row], rounded);
    turned.put(lane, rounded, turned_step * scale);
  }

  // Turns one vector of scores into weights. Each query sees the first `seen` keys, and any other adds an exact zero.
  LS_NOINLINE void soften(const KeyBlock& vectors, Ints seen, int lane, Weights& weights, Sums& sums) const {
    const int v = lane / kLanes, count = round_up(vectors.count, kWord);
    Floats top = splat(kNoScore), odds_sum{}, mass{};
    for (int k = 0; k < count; ++k) top = seen > k ? max(weights.words[k][v], top) : top;
    for (int k = 0; k < count; ++k) {
      const Floats odds = exp2(weights.words[k][v] - top);
      odds_sum += seen > k ? odds : Floats{};
      mass += weights.words[k][v] = seen > k ? odds * vectors.scales[k] : Floats{};
    }
    Floats step = splat(1);
    if constexpr (kWord == 2) {
      // Weights that add up to no more than 2^15 cannot overflow a sum, whatever the vectors.
      step = max(splat(1e-37f), mass * (1.0f / 32700));
      const Floats inverse = 1.0f / step;
      for (int k = 0; k < count; k += 2) {
        const Words low = Words(weights.words[k][v] * inverse + kRounder) & 0xffff;
        weights.words[k / 2][v] = Floats(low | Words(weights.words[k + 1][v] * inverse + kRounder) << 16);
      }
    }
    Floats largest = load(sums.largest + lane), total = load(sums.total + lane);
    const Shares shares = Shares::fold(largest, total, top, odds_sum);
    store(sums.largest + lane, largest), store(sums.total + lane, total);
    store(weights.step + lane, step), store(weights.old + lane, shares.old), store(weights.added + lane, shares.added);
  }

  // Adds kPair elements of the weighted vectors to each query's sum. Of 16-bit ones, the even elements come first.
  template <int kRows>
  LS_NOINLINE void mix(const KeyBlock& vectors, const Weights& weights, int lane, int d, float* sum) const {
    // Lanes past a vector's end gather rubbish, unused. A strip has room for one register of it.
    const size_t at = d * sizeof(Element), second = d + kLanes < rank_ ? at + sizeof(Words) : at;
    const char* word = reinterpret_cast<const char*>(weights.words) + lane * 4;
    Tile<N, kRows> tile;
    tile.clear();
    for (auto *key = vectors.keys, *end = key + vectors.count; key < end; key += kWord, word += kStepBytes) {
      if constexpr (kWord == 2) {
        const Words a = load<Words>(key[0] + at), b = load<Words>(key[1] + at);
        tile.template step<4>(word, Ints((a & 0xffff) | b << 16), Ints(a >> 16 | (b & 0xffff0000)));
      } else {
        tile.template step<4>(word, key[0] + at, key[0] + second);
      }
    }
    const int width = width_;
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Shares shares{splat(weights.old[lane + r]), splat(weights.added[lane + r])};
      const Floats step = splat(weights.step[lane + r]);
      float* to = sum + r * width + d;
      store(to, shares.mix(load(to), tile.total(r, 0) * step));
      store(to + kLanes, shares.mix(load(to + kLanes), tile.total(r, 1) * step));
    }
  }

  void finish(const Panel& panel, int lane, const float* sum, float total) const {
    float* to = slot(panel.first + lane);
    const float inverse = total == 0 ? 0 : 1 / total;
    for (int d = 0, end = rank_; d < end; d += kPair) {
      Floats a = load(sum + d) * inverse, b = load(sum + d + kLanes) * inverse;
      if constexpr (kWord == 2) interleave(a, b);
      store(to + d, a), store(to + d + kLanes, b);
    }
  }

  Pool& pool_;
  const Op& op_;
  const Attention& layer_;
  const Latent& latent_;
  const std::vector<Token>& tokens_;
  const Rows turns_;
  const int rows_, rank_, width_;  // The last is the rank with its padding.
  Rows slots_;
};

template <class Stored>
void store_latent(const Op& op, const Token& token, Rows turns) {
  const Attention& layer = op.attention;
  const int rank = op.latent.absorb.outputs;
  const float* row = op.keys[token.input_row];
  alignas(kCacheLine) float vector[kMaxHeadDim];
  alignas(kCacheLine) typename Stored::Element rounded[kMaxHeadDim];
  NormedRow(row, rank, layer.k_norm).read(0, rank, vector);
  const float scale = Stored::scale(vector, rank);
  round_group<Stored>(vector, rank, scale, rounded);
  KeyRows<Stored>{op.latent.vectors, rank}.put(token, rounded, scale);
  const float key_scale = turn_head<Stored>(row + rank, layer, Norm{}, turns[token.input_row], rounded);
  KeyRows<Stored>{layer.kv, layer.head_dim}.put(token, rounded, key_scale);
}

void attend_latent(Pool& pool, const Op& op, const std::vector<Token>& tokens, const std::vector<Token>& queries,
                   Rows turns) {
  with_stored(op.attention.kv_format, [&](auto n, auto stored) {
    using Stored = decltype(stored);
    for_each_row(pool, static_cast<int>(tokens.size()), [&](int row) { store_latent<Stored>(op, tokens[row], turns); });
    LatentAttention<decltype(n), Stored>(pool, op, queries, turns).run();
  });
}

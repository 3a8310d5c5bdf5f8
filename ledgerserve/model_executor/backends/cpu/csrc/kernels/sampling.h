// Sampling and logprobs, a task for each row. `Draws` and `Scores` in backends/base.py define the results.

constexpr int kFailed = -1;

struct Logits {
  const float* data;
  int count;

  LS_INLINE Floats at(int i) const { return load_first(data + i, count - i, splat(-kInfinity)); }

  // The first of the largest, or kFailed if they are no distribution.
  int argmax() const {
    Floats largest = splat(-kInfinity), flaws{};
    Ints where{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats x = at(i);
      flaws = x < kInfinity ? flaws : splat(1);
      where = x > largest ? Ints{} + i : where;
      largest = max(x, largest);
    }
    const float top = max_lanes(largest)[0];
    if (top == -kInfinity || sum_lanes(flaws)[0] > 0) return kFailed;
    int first = count;
    for (int lane = 0; lane < kLanes; ++lane) {
      if (largest[lane] == top) first = std::min(first, where[lane] + lane);
    }
    return first;
  }
};

// Uniform in (0, 1), for the tokens from `first` on.
LS_INLINE Floats uniform_noise(uint32_t key, int first) {
  Words h = key + Words(lane_numbers() + first) * 0x9E3779B9u;
  h = (h ^ h >> 16) * 0x7FEB352Du;
  h = (h ^ h >> 15) * 0x846CA68Bu;
  h ^= h >> 16;
  const Floats v = max(to_floats(Ints(h >> 1)) * 0x1p-31f, splat(0x1p-32f));
  return v < 1.0f ? v : splat(1 - 0x1p-24f);
}

inline float gumbel(float uniform) { return -std::log(-std::log1p(-uniform)); }

class Draw {
 public:
  Draw(Logits logits, int likeliest, const Draws& draws, int row)
      : logits_(logits),
        likeliest_(likeliest),
        largest_(logits.data[likeliest]),
        temperature_(draws.temperature[row]),
        top_p_(draws.top_p[row]),
        min_p_(draws.min_p[row]),
        top_k_(draws.top_k[row]),
        key_(draws.keys[row]) {}

  // A winner that the filters reject rules out everything that is no likelier, so few rounds are needed.
  int token() const {
    for (float floor = -kInfinity;;) {
      const int winner = best_above(floor);
      floor = logits_.data[winner];
      if (floor == largest_ || is_kept(floor)) return winner;
    }
  }

 private:
  LS_INLINE Floats scaled(Floats logits) const { return (logits - largest_) / temperature_; }

  // The token with the best noisy score, among those over the floor that pass min_p.
  int best_above(float floor) const {
    int winner = likeliest_;
    float best = gumbel(uniform_noise(key_, winner)[0]);
    float bar = std::exp(best - 0.001f);
    for (int i = 0; i < logits_.count; i += kLanes) {
      const Floats logits = logits_.at(i), z = scaled(logits), odds = exp(z), noise = uniform_noise(key_, i);
      // As gumbel(v) <= -log(v), a token can win only if exp(z) > v * exp(best). Few do, and only they need logarithms.
      const Floats lead = logits > floor ? odds - noise * bar : Floats{};
      if (!(max_lanes(lead)[0] > 0)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (lead[lane] <= 0 || odds[lane] < min_p_) continue;
        const float score = z[lane] + gumbel(noise[lane]);
        if (score < best || (score == best && i + lane > winner)) continue;
        winner = i + lane;
        best = score;
        bar = std::exp(best - 0.001f);
      }
    }
    return winner;
  }

  bool is_kept(float logit) const {
    if (top_k_ == 0 && top_p_ >= 1) return true;
    Floats total{}, mass_above{}, count_above{};
    for (int i = 0; i < logits_.count; i += kLanes) {
      const Floats logits = logits_.at(i), odds = exp(scaled(logits));
      total += odds;
      mass_above += logits > logit ? odds : Floats{};
      count_above += logits > logit ? splat(1) : Floats{};
    }
    if (top_k_ > 0 && sum_lanes(count_above)[0] >= top_k_) return false;
    return top_p_ >= 1 || sum_lanes(mass_above)[0] < top_p_ * sum_lanes(total)[0];
  }

  const Logits logits_;
  const int likeliest_;
  const float largest_, temperature_, top_p_, min_p_;
  const int top_k_;
  const uint32_t key_;
};

void sample(Pool& pool, Rows rows, int row_count, int vocab, const Draws& draws, int32_t* tokens) {
  pool.run(row_count, [&](int row, int) {
    const Logits logits{rows[row], vocab};
    const int likeliest = logits.argmax();
    const bool settled = likeliest == kFailed || draws.temperature[row] == 0;
    tokens[row] = settled ? likeliest : Draw(logits, likeliest, draws, row).token();
  });
}

void score_row(Logits logits, const Scores& scores, int64_t row, int32_t* order) {
  const int likeliest = logits.argmax();
  const float largest = likeliest == kFailed ? std::numeric_limits<float>::quiet_NaN() : logits.data[likeliest];
  Floats total{};
  for (int i = 0; i < logits.count; i += kLanes) total += exp(logits.at(i) - largest);
  const float log_total = std::log(sum_lanes(total)[0]);
  const float* x = logits.data;

  for (int64_t i = row * scores.id_count; i < (row + 1) * scores.id_count; ++i) {
    scores.of_ids[i] = x[scores.ids[i]] - largest - log_total;
  }
  if (scores.top_count == 0) return;
  std::iota(order, order + logits.count, 0);
  if (likeliest != kFailed) order_by_logit(x, order, scores.top_count, logits.count);
  for (int i = 0; i < scores.top_count; ++i) {
    scores.top_ids[row * scores.top_count + i] = order[i];
    scores.top[row * scores.top_count + i] = x[order[i]] - largest - log_total;
  }
}

void logprobs(Pool& pool, Rows rows, int row_count, int vocab, const Scores& scores) {
  pool.reserve_scratch(vocab * sizeof(int32_t));
  pool.run(row_count, [&](int row, int thread) {
    score_row({rows[row], vocab}, scores, row, reinterpret_cast<int32_t*>(pool.scratch(thread)));
  });
}

// Gated DeltaNet and Mamba2. A prompt goes through the same recurrence as a new token, one token after the other, so a
// state does not depend on how its tokens were cut into steps.

class RecurrentLayer {
  static constexpr int kConvChannels = 256;  // In a task.
  // The columns of a head's matrix never meet. A band of them stays in the first-level cache for all of a run's tokens.
  static constexpr int kBandVectors = 4, kBand = kBandVectors * kLanes;
  using BandRow = Floats[kBandVectors];

  // What a token's inputs come to for one head.
  struct Gates {
    float decay, strength, q_scale, k_scale;
  };

 public:
  RecurrentLayer(Pool& pool, const Op& op)
      : pool_(pool),
        op_(op),
        layer_(op.recurrence),
        is_delta_(!layer_.skip),
        keys_(layer_.key_heads * layer_.key_dim),
        values_(layer_.value_heads * layer_.value_dim),
        channels_(2 * keys_ + values_),
        bands_(ceil_div(layer_.value_dim, kBand)) {}

  void run(const std::vector<Run>& runs, int rows) const {
    const int count = static_cast<int>(runs.size()), parts = ceil_div(channels_, kConvChannels),
              heads = layer_.value_heads;
    const size_t history_bytes = layer_.conv_width * kConvChannels * sizeof(float);
    pool_.reserve_scratch(std::max(history_bytes, bands_ * layer_.key_dim * sizeof(BandRow) + rows * sizeof(Gates)));
    // By part first, so that the threads' shares are even when a prompt runs beside single tokens.
    pool_.run(parts * count, [&](int task, int thread) {
      convolve(runs[task % count], task / count * kConvChannels, reinterpret_cast<float*>(pool_.scratch(thread)));
    });
    pool_.run(heads * count, [&](int task, int thread) {
      scan(runs[task % count], task / count, reinterpret_cast<BandRow*>(pool_.scratch(thread)));
    });
    for_each_row(pool_, rows, [&](int row) { finish(row); });
  }

 private:
  // In place, and therefore from the last token to the first.
  void convolve(const Run& run, int first, float* scratch) const {
    const int past = layer_.conv_width - 1, count = std::min(kConvChannels, channels_ - first);
    float* stored = layer_.inputs + int64_t{run.state} * past * channels_ + first;
    const Rows before{scratch, kConvChannels};
    const auto input = [&](int t) { return t < 0 ? before[past + t] : op_.input[run.first_row + t] + first; };
    for (int j = 0; j < past; ++j) {
      if (run.fresh) std::fill_n(before[j], count, 0.0f);
      if (!run.fresh) std::copy_n(stored + j * channels_, count, before[j]);
    }
    for (int j = 0; j < past; ++j) std::copy_n(input(run.kept - past + j), count, stored + j * channels_);
    for (int t = run.count - 1; t >= 0; --t) {
      for (int i = 0; i < count; i += kLanes) {
        Floats sum = load_first(layer_.conv_bias + first + i, count - i);
        for (int j = 0; j <= past; ++j) {
          const Floats tap = load_first(layer_.conv + j * channels_ + first + i, count - i);
          sum = fma(tap, load_first(input(t - past + j) + i, count - i), sum);
        }
        store_first(input(t) + i, count - i, silu(sum));
      }
    }
  }

  // Works on a copy of the head's matrix, band after band. The slot gets each band as it is after the kept tokens.
  void scan(const Run& run, int head, BandRow* copy) const {
    const int height = layer_.key_dim, width = layer_.value_dim;
    const int key = head / (layer_.value_heads / layer_.key_heads) * height;
    float* stored = layer_.matrices + (int64_t{run.state} * layer_.value_heads + head) * height * width;
    for (int i = 0; i < height; ++i) {
      for (int j = 0; j < bands_ * kBand; j += kLanes) {
        const Floats v = run.fresh ? Floats{} : load_first(stored + i * width + j, width - j);
        copy[j / kBand * height + i][j % kBand / kLanes] = v;
      }
    }
    Gates* gates = reinterpret_cast<Gates*>(copy + bands_ * height);
    for (int t = 0; t < run.count; ++t) gates[t] = gates_of(op_.input[run.first_row + t], head, key);

    for (int column = 0; column < width; column += kBand) {
      BandRow* band = copy + column / kBand * height;
      const auto advance = [&](int first, int end) {
        for (int t = first; t < end; ++t) {
          const float* x = op_.input[run.first_row + t];
          const int at = head * width + column;
          float* y = op_.result[run.first_row + t] + at;
          step(band, gates[t], x + key, x + keys_ + key, x + 2 * keys_ + at, y, width - column);
        }
      };
      advance(0, run.kept);
      for (int i = 0; i < height; ++i) {
        LS_UNROLL
        for (int j = 0; j < kBandVectors; ++j) {
          store_first(stored + i * width + column + j * kLanes, width - column - j * kLanes, band[i][j]);
        }
      }
      advance(run.kept, run.count);
    }
  }

  Gates gates_of(const float* x, int head, int key) const {
    const float* a = x + channels_ + values_ + head;
    const float raw = *a + layer_.dt_bias[head], dt = raw > 20 ? raw : std::log1p(std::exp(raw));
    const float decay = exp(splat(layer_.rate[head] * dt))[0];
    if (!is_delta_) return {decay, dt, 1, 1};
    const int dim = layer_.key_dim;
    const float q_scale = 1 / std::sqrt((sum_of_squares(x + key, dim) + 1e-6f) * dim);
    const float k_scale = 1 / std::sqrt(sum_of_squares(x + keys_ + key, dim) + 1e-6f);
    return {decay, 1 / (1 + std::exp(-a[layer_.value_heads])), q_scale, k_scale};
  }

  // One token on one band, of which `count` columns are real.
  LS_INLINE void step(BandRow* band, Gates gates, const float* q, const float* k, const float* v, float* y,
                      int count) const {
    const int height = layer_.key_dim;
    Floats recalled[kBandVectors] = {}, written[kBandVectors], read[kBandVectors] = {};
    for (int i = 0; is_delta_ && i < height; ++i) {
      LS_UNROLL
      for (int j = 0; j < kBandVectors; ++j) recalled[j] = fma(splat(k[i]), band[i][j], recalled[j]);
    }
    LS_UNROLL
    for (int j = 0; j < kBandVectors; ++j) {
      const Floats news = load_first(v + j * kLanes, count - j * kLanes) - recalled[j] * (gates.decay * gates.k_scale);
      written[j] = news * (gates.strength * gates.k_scale);
    }
    for (int i = 0; i < height; ++i) {
      const Floats k_i = splat(k[i]), q_i = splat(q[i]);
      LS_UNROLL
      for (int j = 0; j < kBandVectors; ++j) {
        const Floats state = fma(k_i, written[j], band[i][j] * gates.decay);
        band[i][j] = state;
        read[j] = fma(q_i, state, read[j]);
      }
    }
    LS_UNROLL
    for (int j = 0; j < kBandVectors; ++j) store_first(y + j * kLanes, count - j * kLanes, read[j] * gates.q_scale);
  }

  // DeltaNet norms a head and then gates it. Mamba2 gates, and then norms a group of heads.
  void finish(int row) const {
    const int dim = layer_.value_dim, group = values_ / layer_.key_heads;
    const float *v = op_.input[row] + 2 * keys_, *z = v + values_;
    float* y = op_.result[row];
    for (int head = 0; head < layer_.value_heads; ++head) {
      const NormedRow read(y + head * dim, dim, is_delta_ ? layer_.norm : Norm{});
      for (int i = 0, at = head * dim; i < dim; i += kLanes, at += kLanes) {
        const Floats skipped = is_delta_ ? Floats{} : load_first(v + at, dim - i) * layer_.skip[head];
        store_first(y + at, dim - i, (read.at(i) + skipped) * silu(load_first(z + at, dim - i)));
      }
    }
    if (is_delta_ || !layer_.norm.weight) return;
    for (int first = 0; first < values_; first += group) {
      const NormedRow normed(y + first, group, {layer_.norm.weight + first, layer_.norm.eps});
      for (int i = 0; i < group; i += kLanes) store_first(y + first + i, group - i, normed.at(i));
    }
  }

  Pool& pool_;
  const Op& op_;
  const Recurrence& layer_;
  const bool is_delta_;
  const int keys_, values_, channels_, bands_;
};

void recur(Pool& pool, const Op& op, const std::vector<Run>& runs, int rows) {
  RecurrentLayer(pool, op).run(runs, rows);
}

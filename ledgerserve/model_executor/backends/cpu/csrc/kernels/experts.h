// A mixture of experts. The experts run in ascending order, each on all the rows that chose it, so its weights are read
// once, and a row's sum has the same order in any batch.

class Mixture {
  struct Choice {
    int row;
    float weight;
  };

 public:
  Mixture(Pool& pool, const Op& op, int rows) : pool_(pool), op_(op), layer_(op.experts), rows_(rows) {
    const int outer = round_up(op.width, 32) + 16, inner = round_up(layer_.down.inputs, 32) + 16;
    const size_t floats = size_t(rows) * (outer + inner), choices = size_t(rows) * layer_.count;
    char* scratch = pool.outer_scratch(floats * sizeof(float) + choices * sizeof(float) + rows * sizeof(Choice));
    outer_ = {reinterpret_cast<float*>(scratch), outer};
    inner_ = {outer_[rows], inner};
    weights_ = {inner_[rows], layer_.count};
    chosen_ = reinterpret_cast<Choice*>(weights_[rows]);
  }

  void run() const {
    pool_.reserve_scratch(layer_.count * (sizeof(float) + sizeof(int32_t)));
    pool_.run(rows_, [this](int row, int thread) {
      route(row, reinterpret_cast<float*>(pool_.scratch(thread)));
      begin(row);
    });
    for (int expert = 0; expert < layer_.count; ++expert) {
      int count = 0;
      for (int row = 0; row < rows_; ++row) {
        if (weights_[row][expert] != kUnchosen) chosen_[count++] = {row, weights_[row][expert]};
      }
      if (count > 0) add_expert(expert, count);
    }
  }

 private:
  static constexpr float kUnchosen = -1;

  void route(int row, float* ranked) const {
    const float* scores = op_.scores[row];
    int32_t* order = reinterpret_cast<int32_t*>(ranked + layer_.count);
    for (int e = 0; e < layer_.count; ++e) {
      ranked[e] = scores[e] == scores[e] ? scores[e] : kInfinity;  // Sorting needs an order, which NaN has not.
      order[e] = e;
    }
    order_by_logit(ranked, order, layer_.chosen, layer_.count);
    const float largest = scores[order[0]];
    float total = 0;
    for (int i = 0; i < (layer_.normalize ? layer_.chosen : layer_.count); ++i)
      total += std::exp(scores[order[i]] - largest);
    std::fill_n(weights_[row], layer_.count, kUnchosen);
    for (int i = 0; i < layer_.chosen; ++i) weights_[row][order[i]] = std::exp(scores[order[i]] - largest) / total;
  }

  void begin(int row) const {
    for (int i = 0; i < op_.width; i += kLanes) {
      Floats sum = op_.residual.data ? load(op_.residual[row] + i) : Floats{};
      if (op_.shared.data) sum += times_sigmoid(load(op_.shared[row] + i), splat(op_.scores[row][layer_.count]));
      store(op_.result[row] + i, sum);
    }
  }

  void add_expert(int expert, int count) const {
    const auto product = [&](Matrix matrix, Rows input, Rows result) {
      Op op{};
      matrix.data += expert * matrix_bytes(matrix);
      op.matrix = matrix, op.input = input, op.result = result;
      return op;
    };
    const Op up = product(layer_.gate_up, outer_, inner_), down = product(layer_.down, inner_, outer_);
    for_each_row(pool_, count, [&](int i) {
      NormedRow(op_.input[chosen_[i].row], op_.width, op_.norm).read(0, op_.width, outer_[i]);
    });
    linear(pool_, up, count, &down.matrix);
    linear(pool_, down, count, nullptr);
    for_each_row(pool_, count, [&](int i) {
      float* sum = op_.result[chosen_[i].row];
      const Floats weight = splat(chosen_[i].weight);
      for (int j = 0; j < op_.width; j += kLanes) store(sum + j, fma(load(outer_[i] + j), weight, load(sum + j)));
    });
  }

  Pool& pool_;
  const Op& op_;
  const Experts& layer_;
  const int rows_;
  Rows weights_;  // Of each expert, for each row.

  // Of the expert being run.
  Choice* chosen_;
  Rows outer_, inner_;
};

void experts(Pool& pool, const Op& op, int rows) { Mixture(pool, op, rows).run(); }

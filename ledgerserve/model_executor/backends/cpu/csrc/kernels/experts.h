// A mixture of experts. A pair is a row and one of its experts, and pairs are sorted by expert, so that an expert's
// weights are read once. The products of many experts are the tasks of one job, in which each thread works by itself.
// Then each row adds up its own results by ascending expert, which is the same order in any batch.

class Mixture {
  // Pairs are taken in waves of at most this many, which bounds the memory of their results.
  static constexpr int kWavePairs = 1024;
  static constexpr int kTasksPerThread = 4;
  // With this many multiplications for each thread in one expert's product, a job of its own costs next to nothing.
  static constexpr int64_t kLargeProduct = 1 << 25;

  // Some outputs of one expert's matrix, for some of the wave's pairs.
  struct Task {
    Matrix matrix;
    int first_output, first_pair, pairs;
  };

  struct Tasks {
    std::vector<Task> list;
    bool in_turn;  // All threads then work on each.
  };

 public:
  Mixture(Pool& pool, const Op& op, int rows)
      : pool_(pool),
        op_(op),
        layer_(op.experts),
        rows_(rows),
        choices_(size_t(rows) * layer_.chosen),
        places_(choices_.size(), -1),
        starts_(layer_.own_count + 1) {
    const int outer = round_up(op.width, 32) + 16, inner = round_up(layer_.down.inputs, 32) + 16;
    const int most = std::min<size_t>(kWavePairs, choices_.size());
    results_ = {reinterpret_cast<float*>(pool.outer_scratch(sizeof(float) * most * (outer + inner))), outer};
    inner_ = {results_[most], inner};
  }

  void run() {
    pool_.reserve_scratch(Router::scratch_bytes(layer_));
    pool_.run(rows_, [this](int row, int thread) {
      Router(layer_, op_.scores[row], pool_.scratch(thread)).choose(&choices_[row * layer_.chosen]);
    });
    sort_pairs();
    const int count = starts_.back(), waves = std::max(1, ceil_div(count, kWavePairs));
    for (int wave = 0; wave < waves; ++wave) {
      first_ = cut(count, waves, wave), end_ = cut(count, waves, wave + 1);
      const Tasks ups = tasks_of(layer_.gate_up), downs = tasks_of(layer_.down);
      multiply(ups, downs.list, inner_, op_.activation,
               [this](Pool& pool, const Task& task) { return gather(pool, task); });
      multiply(downs, {}, results_, {}, [this](Pool&, const Task& task) { return part(inner_, task.first_pair, 0); });
      for_each_row(pool_, rows_, [&](int row) { add_up(row, wave == 0); });
    }
  }

  void record(int first_row) const {
    const int count = std::min(rows_, layer_.record_rows - first_row) * layer_.chosen;
    for (int i = 0; i < count; ++i) layer_.record[int64_t{first_row} * layer_.chosen + i] = choices_[i].expert;
  }

 private:
  static Rows part(Rows rows, int row, int column) { return {rows[row] + column, rows.stride}; }

  void sort_pairs() {
    const auto for_each_own = [this](const auto& body) {
      for (int i = static_cast<int>(choices_.size()) - 1; i >= 0; --i) {
        const int own = choices_[i].expert - layer_.own_first;
        if (own >= 0 && own < layer_.own_count) body(i, starts_[own]);
      }
    };
    for_each_own([](int, int& count) { ++count; });
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    pairs_.resize(starts_.back());
    for_each_own([this](int choice, int& start) { pairs_[places_[choice] = --start] = choice; });
  }

  // Where there are few experts for the threads, or one has many of the pairs, it is cut into several tasks.
  // Each of those stages the inputs again, so large products take turns instead. So do those of a scattered matrix,
  // which cannot be cut: its order lies behind its panels.
  Tasks tasks_of(const Matrix& stack) const {
    const size_t bytes = matrix_bytes(stack);
    const int panels = panel_count(stack), wanted = pool_.threads() == 1 ? 1 : kTasksPerThread * pool_.threads();
    const auto pairs_of = [this](int own) { return std::min(starts_[own + 1], end_) - std::max(starts_[own], first_); };
    int experts = 0;
    for (int own = 0; own < layer_.own_count; ++own) experts += pairs_of(own) > 0;
    const int64_t work = int64_t{end_ - first_} * stack.outputs * stack.inputs;
    Tasks tasks{{}, stack.layout.scattered || work > kLargeProduct * experts * pool_.threads()};
    for (int own = 0; own < layer_.own_count; ++own) {
      const int first = std::max(starts_[own], first_), pairs = pairs_of(own);
      if (pairs <= 0) continue;
      const int parts = tasks.in_turn ? 1 : std::min(panels, ceil_div(wanted * pairs, end_ - first_));
      for (int i = 0; i < parts; ++i) {
        const int panel = cut(panels, parts, i), output = panel * panel_outputs(stack);
        Matrix m = stack;
        m.data = panel_at(stack, panel) + own * bytes;
        m.outputs = std::min(cut(panels, parts, i + 1) * panel_outputs(stack), stack.outputs) - output;
        if (m.bias) m.bias += own * stack.outputs + output;
        if (m.up_bias) m.up_bias += own * stack.outputs + output;
        tasks.list.push_back({m, output, first - first_, pairs});
      }
    }
    return tasks;
  }

  template <class Input>
  void multiply(const Tasks& tasks, const std::vector<Task>& later, Rows result, Activation activation,
                const Input& input) const {
    const int count = static_cast<int>(tasks.list.size());
    const auto run_task = [&](int i, int thread, Pool& pool) {
      const Task& task = tasks.list[i];
      Op op{};
      op.matrix = task.matrix, op.activation = activation;
      op.input = input(pool, task), op.result = part(result, task.first_pair, task.first_output);
      // What this thread will most likely take next.
      const Matrix* next = i + 1 < count ? &tasks.list[i + 1].matrix : nullptr;
      if (i + 1 == (tasks.in_turn ? count : pool_.share(count, thread + 1)) && !later.empty()) {
        next = &later[pool_.share(static_cast<int>(later.size()), thread)].matrix;
      }
      linear(pool, op, task.pairs, next);
    };
    if (tasks.in_turn) {
      for (int i = 0; i < count; ++i) run_task(i, 0, pool_);
    } else {
      pool_.run_nested(count, run_task);
    }
  }

  // The inputs of a task's pairs, side by side. The whole pool's scratch is taken, but its results are yet to come.
  Rows gather(Pool& pool, const Task& task) const {
    const size_t bytes = sizeof(float) * task.pairs * results_.stride;
    const Rows to =
        &pool == &pool_ ? results_ : Rows{reinterpret_cast<float*>(pool.outer_scratch(bytes)), results_.stride};
    for_each_row(pool, task.pairs, [&](int i) {
      const int choice = pairs_[first_ + task.first_pair + i];
      const NormedRow x(op_.input[choice / layer_.chosen], op_.width, op_.norm);
      const float weight = layer_.routing.weighs_input ? choices_[choice].weight : 1;
      float* row = to[i];
      for (int j = 0, width = op_.width; j < width; j += kLanes) store(row + j, x.at(j) * weight);
    });
    return to;
  }

  void add_up(int row, bool begins) const {
    float* sum = op_.result[row];
    const int width = op_.width;
    for (int i = 0; begins && i < width; i += kLanes) {
      Floats start = op_.residual.data ? load(op_.residual[row] + i) : Floats{};
      if (op_.shared.data) start += times_sigmoid(load(op_.shared[row] + i), splat(op_.scores[row][layer_.count]));
      store(sum + i, start);
    }
    for (int choice = row * layer_.chosen; choice < (row + 1) * layer_.chosen; ++choice) {
      if (places_[choice] < first_ || places_[choice] >= end_) continue;
      const float* result = results_[places_[choice] - first_];
      const Floats weight = splat(layer_.routing.weighs_input ? 1 : choices_[choice].weight);
      for (int i = 0; i < width; i += kLanes) store(sum + i, fma(load(result + i), weight, load(sum + i)));
    }
  }

  Pool& pool_;
  const Op& op_;
  const Experts& layer_;
  const int rows_;
  std::vector<Choice> choices_;  // Row after row.
  std::vector<int> places_;      // Each choice's pair, or -1 if the expert is not here.
  std::vector<int> pairs_;       // Each pair's choice.
  std::vector<int> starts_;      // Each expert's first pair, and then the end.

  // Of the wave being run.
  int first_ = 0, end_ = 0;
  Rows inner_, results_;
};

void experts(Pool& pool, const Op& op, int first_row, int rows) {
  Mixture mixture(pool, op, rows);
  mixture.run();
  mixture.record(first_row);
}

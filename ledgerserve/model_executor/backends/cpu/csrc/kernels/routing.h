// Chooses one row's experts, and weighs them. architectures/layers.py says how.

struct Choice {
  int expert;
  float weight;
};

class Router {
 public:
  static size_t scratch_bytes(const Experts& layer) { return 3 * sizeof(float) * layer.count; }

  Router(const Experts& layer, const float* scores, char* scratch)
      : layer_(layer),
        routing_(layer.routing),
        scores_(scores),
        ranks_(reinterpret_cast<float*>(scratch)),
        group_ranks_(ranks_ + layer.count),
        order_(reinterpret_cast<int32_t*>(group_ranks_ + layer.count)) {}

  // By ascending expert.
  void choose(Choice* choices) const {
    rank();
    order(ranks_, layer_.chosen, layer_.count);
    const bool weighs_alone = routing_.sigmoid && !routing_.normalize;
    const Total total = weighs_alone ? Total{} : total_of(routing_.normalize ? layer_.chosen : layer_.count);
    std::sort(order_, order_ + layer_.chosen);
    for (int i = 0; i < layer_.chosen; ++i) {
      const int expert = order_[i];
      choices[i] = {expert, weight(expert, total) * routing_.scale * (layer_.scales ? layer_.scales[expert] : 1)};
    }
  }

 private:
  struct Total {
    float largest = 0, sum = 1;
  };

  float weight(int expert, Total total) const {
    const float score = scores_[expert];
    return (routing_.sigmoid ? 1 / (1 + std::exp(-score)) : std::exp(score - total.largest)) / total.sum;
  }

  // Of the first experts in `order_`.
  Total total_of(int count) const {
    float largest = scores_[order_[0]], sum = 0;
    for (int i = 1; i < count; ++i) largest = std::max(largest, scores_[order_[i]]);
    for (int i = 0; i < count; ++i) sum += weight(order_[i], {largest, 1});
    return {largest, sum + 1e-20f};
  }

  void order(float* ranks, int top, int count) const {
    for (int i = 0; i < count; ++i) {
      if (ranks[i] != ranks[i]) ranks[i] = kInfinity;  // Sorting needs an order, which NaN has not.
      order_[i] = i;
    }
    order_by_logit(ranks, order_, top, count);
  }

  void rank() const {
    const int count = layer_.count;
    if (!layer_.choice_bias && routing_.groups == 1) {
      std::copy_n(scores_, count, ranks_);  // The weights' order, without the ties that rounding adds.
      return;
    }
    std::iota(order_, order_ + count, 0);
    const Total total = routing_.sigmoid ? Total{} : total_of(count);
    for (int e = 0; e < count; ++e) ranks_[e] = weight(e, total) + (layer_.choice_bias ? layer_.choice_bias[e] : 0);
    if (routing_.groups > 1) drop_groups();
  }

  void drop_groups() const {
    const int size = layer_.count / routing_.groups;
    for (int group = 0; group < routing_.groups; ++group) {
      float first = -kInfinity, second = -kInfinity;
      for (int e = group * size; e < (group + 1) * size; ++e) {
        second = std::max(second, std::min(first, ranks_[e]));
        first = std::max(first, ranks_[e]);
      }
      group_ranks_[group] = first + second;
    }
    order(group_ranks_, routing_.chosen_groups, routing_.groups);
    for (int i = routing_.chosen_groups; i < routing_.groups; ++i) {
      std::fill_n(ranks_ + order_[i] * size, size, -kInfinity);
    }
  }

  const Experts& layer_;
  const Routing& routing_;
  const float* scores_;
  float *ranks_, *group_ranks_;
  int32_t* order_;
};

// Functions of vectors and of single rows, and the norm operations.

// These two leave their result in every lane.
template <int kDistance = kLanes / 2, class V>
LS_INLINE V sum_lanes(V v) {
  v += V(swap_lanes<kDistance>(Floats(v)));
  if constexpr (kDistance > 1) v = sum_lanes<kDistance / 2>(v);
  return v;
}

template <int kDistance = kLanes / 2>
LS_INLINE Floats max_lanes(Floats v) {
  v = max(v, swap_lanes<kDistance>(v));
  if constexpr (kDistance > 1) v = max_lanes<kDistance / 2>(v);
  return v;
}

// A float of moderate size plus this one is rounded to an integer, which then lies in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLog2E = 1.44269504f;

// The nearest integers, in two's complement.
LS_INLINE Words rounded(Floats v) { return Words(v + kRounder) - Words(splat(kRounder)); }

// For x <= 88, within 3e-7; exactly 1 at 0, and NaN for NaN. Below -64 it is 0, because products with anything smaller
// would be subnormal, and those take a hundred times as long.
LS_INLINE Floats exp(Floats x) {
  const Floats rounded = fma(x, splat(kLog2E), splat(kRounder + 127));
  const Floats n = rounded - (kRounder + 127);
  const Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));  // x - n * ln 2, in two parts.
  Floats p = splat(8.29031e-3f);
  p = fma(p, r, splat(4.18979e-2f));
  p = fma(p, r, splat(1.666764e-1f));
  p = fma(p, r, splat(4.999915e-1f));
  p = fma(p, r, splat(9.999997e-1f));
  p = fma(p, r, splat(1));
  return x < -64.0f ? Floats{} : p * Floats(Words(rounded) << 23);
}

// Cheaper, and within 3e-6. It stops falling at -64.
LS_INLINE Floats exp2(Floats x) {
  x = max(splat(-64), x);
  const Floats rounded = x + (kRounder + 127), r = x - (rounded - (kRounder + 127));
  Floats p = splat(9.582853e-3f);
  p = fma(p, r, splat(5.590642e-2f));
  p = fma(p, r, splat(2.402410e-1f));
  p = fma(p, r, splat(6.931242e-1f));
  return fma(p, r, splat(1)) * Floats(Words(rounded) << 23);
}

LS_INLINE Floats times_sigmoid(Floats x, Floats gate) { return x / (1.0f + exp2(max(splat(-64), gate) * -kLog2E)); }
LS_INLINE Floats silu(Floats x) { return times_sigmoid(x, x); }

// limit * tanh(x / limit), within 3e-7 of the limit.
LS_INLINE Floats capped(Floats x, float limit) {
  const Floats small = exp(max(x, -x) * (-2 / limit)), size = (1.0f - small) / (1.0f + small) * limit;
  return x < 0.0f ? -size : size;
}

LS_INLINE float sum_of_squares(const float* x, int count) {
  Floats squares{};
  for (int i = 0; i < count; i += kLanes) {
    const Floats v = load_first(x + i, count - i);
    squares = fma(v, v, squares);
  }
  return sum_lanes(squares)[0];
}

// A row as its norm leaves it, to be read a vector at a time. Past its end it reads as zeros.
class NormedRow {
 public:
  NormedRow(const float* x, int width, Norm norm) : x_(x), weight_(norm.weight), width_(width) {
    if (weight_) scale_ = 1 / std::sqrt(sum_of_squares(x, width) / width + norm.eps);
  }

  LS_INLINE Floats at(int i) const {
    const Floats v = load_first(x_ + i, width_ - i);
    return weight_ ? v * scale_ * load_first(weight_ + i, width_ - i) : v;
  }

  // Writes whole vectors.
  LS_INLINE void read(int first, int count, float* to) const {
    const NormedRow row = *this;  // Or each store would have the members read again.
    const int whole = std::min(count, width_ - first) / kLanes * kLanes;
    int i = 0;
    if (row.weight_) {
      for (; i < whole; i += kLanes)
        store(to + i, load(row.x_ + first + i) * row.scale_ * load(row.weight_ + first + i));
    } else {
      for (; i < whole; i += kLanes) store(to + i, load(row.x_ + first + i));
    }
    for (; i < count; i += kLanes) store(to + i, row.at(first + i));
  }

 private:
  const float *x_, *weight_;
  int width_;
  float scale_ = 1;
};

// Operations that are cheap for each row give a task this many.
constexpr int kTaskRows = 16;

template <class Body>
void for_each_row(Pool& pool, int rows, const Body& body) {
  pool.run(ceil_div(rows, kTaskRows), [&](int task, int) {
    for (int row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) body(row);
  });
}

void norm(Pool& pool, const Op& op, int rows) {
  for_each_row(pool, rows,
               [&](int row) { NormedRow(op.input[row], op.width, op.norm).read(0, op.width, op.result[row]); });
}

void layer_norm(Pool& pool, const Op& op, int rows) {
  for_each_row(pool, rows, [&](int row) {
    const int width = op.width;
    const float *x = op.input[row], *weight = op.norm.weight, *bias = op.norm_bias;
    float* to = op.result[row];
    Floats sum{}, squares{};
    for (int i = 0; i < width; i += kLanes) sum += load_first(x + i, width - i);
    const Floats mean = sum_lanes(sum) / static_cast<float>(width);
    for (int i = 0; i < width; i += kLanes) {
      const Floats centred = load_first(x + i, width - i, mean) - mean;
      squares = fma(centred, centred, squares);
    }
    const float scale = 1 / std::sqrt(sum_lanes(squares)[0] / width + op.norm.eps);
    for (int i = 0; i < width; i += kLanes) {
      const Floats normed = (load_first(x + i, width - i, mean) - mean) * scale;
      store(to + i, fma(normed, load_first(weight + i, width - i), load_first(bias + i, width - i)));
    }
  });
}

// result = norm(input) @ matrix.T + bias, then SwiGLU or a residual.
//
// A task multiplies a block of rows by one panel, a tile of rows at a time. Each output has a lane of its own and is
// summed over the inputs in order, so no cut into blocks, tiles or tasks can change its bits.

// A thread first stages the block in its scratch: normed, quantized if need be, and in the order that tiles read it,
// which is a piece of each of the tile's rows in turn. So the norm costs no job, and a tile needs one pointer.
struct FloatPiece {
  static constexpr int kInputs = kRun;
  float values[kRun];

  LS_INLINE void fill(const NormedRow& row, int first) {
    LS_UNROLL
    for (int i = 0; i < kRun; i += kLanes) store(values + i, row.at(first + i));
  }
};

struct Int8Piece {
  static constexpr int kInputs = kGroup;
  int32_t quads[kGroup / 4];
  float scale;
  int32_t start;  // A sum that starts here loses what kInt8Offset adds to it.

  LS_INLINE void fill(const NormedRow& row, int first) {
    Group64 group;
    LS_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) group.vectors[i] = row.at(first + i * kLanes);
    group.rotate();
    scale = group.scale();
    const float start_sum = kRounder + group.round(scale, 0, quads);
    start = static_cast<int32_t>((load<uint32_t>(&start_sum) - load<uint32_t>(&kRounder)) * -kInt8Offset);
  }
};

template <Format kFormat, int kRows>
LS_INLINE void accumulate(Sums<kRows>& sums, const FloatPiece* x, const char* weights, Prefetcher& ahead) {
  constexpr int kLines = panel_bytes(kFormat, kRun) / kCacheLine, kFetches = round_up(kLines, Prefetcher::kStreams);
  LS_UNROLL
  for (int i = 0; i < kRun; ++i) {
    LS_UNROLL
    for (int f = i * kFetches / kRun; f < (i + 1) * kFetches / kRun; ++f) ahead.fetch(f % Prefetcher::kStreams);
    const Floats first = load_weights<kFormat>(weights, i, 0), second = load_weights<kFormat>(weights, i, 1);
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) add_product(sums[r], x[r].values[i], first, second);
  }
}

template <Format kFormat, int kRows>
LS_INLINE void accumulate(Sums<kRows>& sums, const Int8Piece* x, const char* weights, Prefetcher& ahead) {
  constexpr int kSteps = kGroup / 4, kFetches = kGroup * kPair / kCacheLine;
  Ints dots[kRows][2];
  LS_UNROLL
  for (int r = 0; r < kRows; ++r) dots[r][0] = dots[r][1] = Ints{} + (kInt8Offset ? x[r].start : 0);
  LS_UNROLL
  for (int i = 0; i < kSteps; ++i) {
    LS_UNROLL
    for (int f = i * kFetches / kSteps; f < (i + 1) * kFetches / kSteps; ++f) ahead.fetch(f % Prefetcher::kStreams);
    const Ints first = load<Ints>(weights + (2 * i + 1) * sizeof(Ints));
    const Ints second = load<Ints>(weights + (2 * i + 2) * sizeof(Ints));
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Ints quad = Ints{} + x[r].quads[i];
      dots[r][0] = dot4(dots[r][0], first, quad);
      dots[r][1] = dot4(dots[r][1], second, quad);
    }
  }
  const Words scales = load<Words>(weights);
  LS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    sums[r][0] = fma(to_floats(dots[r][0]), low_bfloats(scales) * x[r].scale, sums[r][0]);
    sums[r][1] = fma(to_floats(dots[r][1]), high_bfloats(scales) * x[r].scale, sums[r][1]);
  }
}

// One job: a matrix, or a slab of its inputs, for all rows.
template <Format kFormat>
class Product {
  static constexpr bool kQuantized = kFormat == Format::kInt8;
  using Piece = std::conditional_t<kQuantized, Int8Piece, FloatPiece>;
  static constexpr int kMaxRows = kQuantized ? kInt8TileRows : kTileRows;
  static constexpr size_t kPieceWeights = panel_bytes(kFormat, Piece::kInputs);

  // A staged block stays in the second-level cache while the panels stream past it.
  static constexpr int kBlockBytes = 600 << 10, kMaxBlockRows = 264;

 public:
  Product(Pool& pool, const Op& op, int rows, int first_input, int inputs, const Matrix* next)
      : pool_(pool), op_(op), matrix_(op.matrix), next_(next), rows_(rows), first_input_(first_input) {
    pieces_ = ceil_div(inputs, Piece::kInputs);
    panels_ = panel_count(matrix_);
    const int fit = kBlockBytes / (pieces_ * sizeof(Piece));
    block_rows_ = std::clamp(fit, kMaxRows, kMaxBlockRows);
    blocks_ = ceil_div(rows, block_rows_);
  }

  void run() const {
    // A thread's scratch begins with the number of the block that it holds.
    pool_.reserve_scratch(kCacheLine + sizeof(Piece) * pieces_ * block_rows_);
    for (int thread = 0; thread < pool_.threads(); ++thread) store(pool_.scratch(thread), -1);
    pool_.run(blocks_ * panels_, [this](int task, int thread) { run_task(task, thread); });
  }

 private:
  void run_task(int task, int thread) const {
    const int block = task / panels_, panel = task % panels_;
    const int first = cut(rows_, blocks_, block), rows = cut(rows_, blocks_, block + 1) - first;
    const int tiles = ceil_div(rows, kMaxRows);
    char* scratch = pool_.scratch(thread);
    Piece* staged = reinterpret_cast<Piece*>(scratch + kCacheLine);
    const bool stale = load<int>(scratch) != block;
    store(scratch, block);

    Prefetcher ahead = prefetcher(task, thread, tiles);
    for (int tile = 0, row = 0; tile < tiles; ++tile) {
      const int count = rows / tiles + (tile < rows % tiles);
      if (stale) stage(first + row, count, staged + row * pieces_);
      multiply<kMaxRows>(first + row, count, staged + row * pieces_, panel, ahead);
      row += count;
    }
  }

  const char* weights(int panel) const { return panel_at(matrix_, panel) + panel_bytes(kFormat, first_input_); }

  // For the panel that this thread will most likely take next, which at the end of its share is in the next matrix.
  Prefetcher prefetcher(int task, int thread, int tiles) const {
    const size_t bytes = pieces_ * kPieceWeights;
    const int calls = tiles * pieces_ * std::max<int>(1, kPieceWeights / kCacheLine / Prefetcher::kStreams);
    const int tasks = blocks_ * panels_;
    if (next_ && (task < pool_.share(tasks, thread) || task + 1 >= pool_.share(tasks, thread + 1))) {
      const char* first = panel_at(*next_, pool_.share(panel_count(*next_), thread));
      return {first, std::min(bytes, panel_bytes(next_->format, next_->inputs)), calls};
    }
    return {weights((task + 1) % panels_), bytes, calls};
  }

  void stage(int first, int count, Piece* to) const {
    for (int r = 0; r < count; ++r) {
      const NormedRow row(op_.input[first + r], matrix_.inputs, op_.norm);
      for (int p = 0; p < pieces_; ++p) to[p * count + r].fill(row, first_input_ + p * Piece::kInputs);
    }
  }

  template <int kRows>
  LS_NOINLINE void multiply(int first, int count, const Piece* x, int panel, Prefetcher& shared) const {
    if constexpr (kRows > 1) {
      if (count < kRows) return multiply<kRows - 1>(first, count, x, panel, shared);
    }
    Prefetcher ahead = shared;  // A copy can live in registers.
    Sums<kRows> sums;
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = Floats{};
    const char* w = weights(panel);
    for (int p = 0; p < pieces_; ++p) accumulate<kFormat, kRows>(sums, x + p * kRows, w + p * kPieceWeights, ahead);
    shared = ahead;

    Sums<kRows> spilled;  // Had `sums` itself an address, it would be kept in memory throughout.
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) spilled[r][0] = sums[r][0], spilled[r][1] = sums[r][1];
    finish(first, kRows, spilled, panel * panel_outputs(matrix_));
  }

  LS_NOINLINE void finish(int first, int count, const Floats (*sums)[2], int output) const {
    // Later slabs add to what the first one wrote.
    const Rows result = op_.result, residual = first_input_ > 0 ? result : op_.residual;
    Floats bias[2] = {};
    if (matrix_.bias && first_input_ == 0) {
      bias[0] = load(matrix_.bias + output);
      bias[1] = load(matrix_.gated ? matrix_.up_bias + output : matrix_.bias + output + kLanes);
    }
    for (int r = 0; r < count; ++r) {
      Floats a = sums[r][0] + bias[0], b = sums[r][1] + bias[1];
      float* to = result[first + r] + output;
      if (matrix_.gated) {
        store(to, silu(a) * b);
        continue;
      }
      if (residual.data) {
        a += load(residual[first + r] + output);
        b += load(residual[first + r] + output + kLanes);
      }
      store(to, a);
      store(to + kLanes, b);
    }
  }

  Pool& pool_;
  const Op& op_;
  const Matrix& matrix_;
  const Matrix* next_;
  int rows_, first_input_, pieces_, panels_, block_rows_, blocks_;
};

// With more inputs than this, too few rows would fit a block to pay for reading the weights.
constexpr int kSlabInputs = 2048;

void linear(Pool& pool, const Op& op, int rows, const Matrix* next) {
  const int inputs = op.matrix.inputs;
  // SwiGLU needs whole sums. The cut depends on the matrix alone, so it is the same for every batch.
  const int slabs = op.matrix.gated ? 1 : ceil_div(inputs, kSlabInputs);
  const int slab = round_up(ceil_div(inputs, slabs), kGroup);
  for (int first = 0; first < inputs; first += slab) {
    const bool last = first + slab >= inputs;
    with_format(op.matrix.format, [&](auto format) {
      Product<format()>(pool, op, rows, first, last ? inputs - first : slab, last ? next : nullptr).run();
    });
  }
}

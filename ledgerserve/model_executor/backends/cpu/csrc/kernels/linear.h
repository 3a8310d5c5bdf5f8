// result = norm(input) @ matrix.T + bias, then an activation or a residual.
//
// A task multiplies a block of rows by one panel, a tile of rows at a time. Each output has a lane of its own and is
// summed over the inputs in order, so no cut into blocks, tiles or tasks can change its bits.

// A group of one row's inputs: normed and rounded. They are staged in the order that a tile reads them, which is a
// group of each of its rows in turn.
template <class N>
struct Staged {
  typename N::Element elements[N::kGroup];
  float scale;
  int32_t start;  // A sum that starts here loses what the weights' offset adds to it.

  LS_INLINE void fill(const NormedRow& row, int first, int count) {
    alignas(kCacheLine) float values[N::kGroup];
    prefetch_to_write(this, sizeof *this);
    row.read(first, count, values);
    N::mix(values, count);
    scale = N::scale(values, count);
    const float inverse = 1 / scale;
    Words sum{};
    for (int i = 0; i < count; i += kLanes) {
      const Floats v = load(values + i) * inverse;
      N::round(v, elements + i);
      sum += rounded(v);
    }
    if constexpr (N::kOffset != 0) start = -N::kOffset * sum_lanes(sum)[0];
  }
};

// Writes a tile's sums, for the panel that begins at `output`. With `adds`, they are added to what was written before.
LS_INLINE void finish(const Op& op, int first, int count, const Floats (*sums)[2], int output, bool adds) {
  const Matrix& matrix = op.matrix;
  const Rows result = op.result, residual = adds ? result : op.residual;
  const bool gated = matrix.gated, activates = op.activation.kind != ActivationKind::kNone;
  Floats bias[2] = {};
  if (matrix.bias && !adds) {
    bias[0] = load(matrix.bias + output);
    bias[1] = load(gated ? matrix.up_bias + output : matrix.bias + output + kLanes);
  }
  for (int r = 0; r < count; ++r) {
    Floats a = sums[r][0] + bias[0], b = sums[r][1] + bias[1];
    float* to = result[first + r] + output;
    if (gated) {
      store(to, activate(op.activation, a, b));
      continue;
    }
    if (activates) a = activate(op.activation, a), b = activate(op.activation, b);
    if (residual.data) {
      a += load(residual[first + r] + output);
      b += load(residual[first + r] + output + kLanes);
    }
    store(to, a);
    store(to + kLanes, b);
  }
}

// A matrix, or a slab of its inputs, for all rows.
template <class N>
class Product {
  using TileSums = Floats[N::kTileRows][2];

  // A block of staged rows stays in the second-level cache while the panels stream past it.
  static constexpr int kBlockBytes = 440 << 10;
  // A lone tile streams its weights. Nearer than this they come too late, and further they are pushed out again.
  static constexpr int kStreamAhead = 8 << 10;
  static constexpr int kUnrolled = 4;

 public:
  Product(Pool& pool, const Op& op, int rows, int first_input, int inputs, const Matrix* next)
      : pool_(pool), op_(op), matrix_(op.matrix), next_(next), rows_(rows), first_input_(first_input), inputs_(inputs) {
    groups_ = ceil_div(inputs, N::kGroup);
    panels_ = panel_count(matrix_);
    next_bytes_ = next ? panel_bytes(*next) : 0;
    tiles_ = ceil_div(rows, N::kTileRows);
    const int tile_bytes = N::kTileRows * inputs * sizeof(typename N::Element);
    blocks_ = ceil_div(tiles_, std::max(1, kBlockBytes / tile_bytes));
    staged_ = reinterpret_cast<Staged<N>*>(pool.shared_scratch(sizeof(Staged<N>) * groups_ * rows));
  }

  void run() const {
    pool_.run(rows_, [this](int row, int) { stage(row); });
    pool_.run(blocks_ * panels_, [this](int task, int thread) { run_task(task, thread); });
  }

 private:
  int first_row(int tile) const { return cut(rows_, tiles_, tile); }

  void stage(int row) const {
    const int tile = ceil_div((row + 1) * tiles_, rows_) - 1, first = first_row(tile),
              rows = first_row(tile + 1) - first;
    if (row + 1 < rows_) prefetch(op_.input[row + 1] + first_input_, inputs_ * sizeof(float));
    const NormedRow x(op_.input[row], matrix_.inputs, op_.norm);
    Staged<N>* to = staged_ + first * groups_ + row - first;
    for (int i = 0; i < inputs_; i += N::kGroup, to += rows) to->fill(x, first_input_ + i, group_inputs<N>(i, inputs_));
  }

  void run_task(int task, int thread) const {
    const int block = task / panels_, panel = task % panels_, output = panel * panel_outputs(matrix_);
    const int first_tile = cut(tiles_, blocks_, block), end_tile = cut(tiles_, blocks_, block + 1);
    const char* weights = slab_of(panel);
    // Other threads staged some of the rows, and the first panel would wait for them one by one.
    if (tiles_ <= 2 && task == pool_.share(panels_, thread)) prefetch(staged_, sizeof *staged_ * groups_ * rows_);
    Prefetcher ahead = prefetcher(task, thread, end_tile - first_tile);
    for (int tile = first_tile, first = first_row(tile), end; tile < end_tile; ++tile, first = end) {
      end = first_row(tile + 1);
      for (int r = first; r < end; ++r)
        prefetch_to_write(op_.result[r] + output, panel_outputs(matrix_) * sizeof(float));
      TileSums sums;
      const Expansion gains(op_, first, first_input_ ? 0 : end - first, sums, output);
      with_rows<N::kTileRows>(
          end - first, [&](auto rows) { multiply<rows()>(staged_ + first * groups_, weights, sums, ahead, gains); });
      gains.add();
      finish(op_, first, end - first, sums, output, first_input_ > 0);
    }
  }

  const char* slab_of(int panel) const { return panel_at(matrix_, panel) + panel_bytes<N>(first_input_); }

  // For the panel that this thread will most likely take next, which at the end of its share is in the next matrix.
  Prefetcher prefetcher(int task, int thread, int tiles) const {
    const size_t bytes = panel_bytes<N>(inputs_);
    const int rounds = tiles * (round_up(inputs_, kPiece) / N::kPerWord / kUnrolled);
    const int tasks = blocks_ * panels_;
    if (tiles <= 1) return {slab_of(task % panels_) + kStreamAhead, bytes, rounds};
    if (next_ && task + 1 == pool_.share(tasks, thread + 1)) {
      return {panel_at(*next_, pool_.share(panel_count(*next_), thread)), std::min(bytes, next_bytes_), rounds};
    }
    return {slab_of((task + 1) % panels_), bytes, rounds};
  }

  template <int kRows>
  LS_NOINLINE void multiply(const Staged<N>* x, const char* weights, TileSums& sums, Prefetcher& shared,
                            const Expansion& gains) const {
    constexpr int kLines = kUnrolled * kStepBytes / kCacheLine;
    Prefetcher ahead = shared;  // A copy can live in registers.
    GainPrefetcher factors(gains);
    LS_UNROLL
    for (int r = 0; r < kRows; ++r) sums[r][0] = sums[r][1] = Floats{};
    for (int first = 0, inputs = inputs_; first < inputs; first += N::kGroup, x += kRows) {
      Tile<N, kRows> tile;
      tile.clear();
      if constexpr (N::kOffset != 0) {
        LS_UNROLL
        for (int r = 0; r < kRows; ++r) tile.sums[r][0] = tile.sums[r][1] = Ints{} + x[r].start;
      }
      const Words scales = load<Words>(weights);
      weights += sizeof scales;
      const auto *word = x->elements, *end = word + group_inputs<N>(first, inputs);
      do {
        LS_UNROLL
        for (int i = 0; i < kUnrolled; ++i, word += N::kPerWord, weights += kStepBytes) {
          LS_UNROLL
          for (int line = i * kLines / kUnrolled; line < (i + 1) * kLines / kUnrolled; ++line) ahead.fetch(line);
          tile.template step<sizeof *x>(word, weights, weights + sizeof(Words));
        }
        ahead.advance(), factors.advance();
      } while (word != end);
      LS_UNROLL
      for (int r = 0; r < kRows; ++r) {
        sums[r][0] = fma(tile.total(r, 0), low_bfloats(scales) * x[r].scale, sums[r][0]);
        sums[r][1] = fma(tile.total(r, 1), high_bfloats(scales) * x[r].scale, sums[r][1]);
      }
    }
    shared = ahead;
  }

  Pool& pool_;
  const Op& op_;
  const Matrix& matrix_;
  const Matrix* next_;
  size_t next_bytes_;  // Of a panel.
  int rows_, first_input_, inputs_, groups_, panels_, tiles_, blocks_;
  Staged<N>* staged_;
};

// With more inputs than this, too few rows would fit a block to pay for reading the weights.
constexpr int kSlabInputs = 2048;

template <class N>
void linear_in(Pool& pool, const Op& op, int rows, const Matrix* next) {
  const int inputs = op.matrix.inputs;
  // An activation needs whole sums. The cut does not depend on the rows, so it is the same for every batch.
  const int slabs = op.activation.kind != ActivationKind::kNone ? 1 : ceil_div(inputs, kSlabInputs);
  const int slab = round_up(ceil_div(inputs, slabs), N::kGroup);
  for (int first = 0; first < inputs; first += slab) {
    const bool last = first + slab >= inputs;
    Product<N>(pool, op, rows, first, last ? inputs - first : slab, last ? next : nullptr).run();
  }
}

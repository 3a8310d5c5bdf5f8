// How KV is stored, and the operation that stores it.
//
// A layer's pool is [kv head][strip], and a strip holds kStrip neighbouring places. Pages play no part here. A word
// holds elements that are summed together, and a lane what is kept apart:
//
//   keys     [head_dim / kPerWord][kStrip][kPerWord]
//   values   [kStrip / kPerWord][head_dim][kPerWord]
//   scales   a float for each key, then one for each value

constexpr int kMaxHeadDim = 512;

template <class N>
struct HeadKv {
  using Element = typename N::Element;
  static constexpr int kWord = N::kPerWord, kWordBytes = kWord * sizeof(Element);

  char* data;
  int dim;

  HeadKv(char* data, int dim) : data(data), dim(dim) {}
  HeadKv(const Attention& layer, int head) : dim(layer.head_dim) {
    data = layer.kv + int64_t{head} * layer.strips * strip_bytes();
  }

  int values_offset() const { return kStrip * dim * sizeof(Element); }
  int scales_offset() const { return 2 * values_offset(); }
  int strip_bytes() const { return scales_offset() + 2 * kStrip * sizeof(float); }
  char* strip(int64_t index) const { return data + index * strip_bytes(); }

  // One place's parts. A key's words lie kStrip words apart, and a value's elements one word apart.
  struct Cell {
    Element *key, *value;
    float *key_scale, *value_scale;
  };

  Cell cell(int64_t place) const {
    char* start = strip(place / kStrip);
    const int lane = place % kStrip;
    Element *keys = reinterpret_cast<Element*>(start), *values = keys + kStrip * dim;
    float* scales = reinterpret_cast<float*>(start + scales_offset());
    return {keys + lane * kWord, values + lane / kWord * kWord * dim + lane % kWord, scales + lane,
            scales + kStrip + lane};
  }

  void copy(const Cell& from, const Cell& to) const {
    for (int d = 0; d < dim; d += kWord) std::memcpy(to.key + d * kStrip, from.key + d * kStrip, kWordBytes);
    for (int d = 0; d < dim; ++d) to.value[d * kWord] = from.value[d * kWord];
    *to.key_scale = *from.key_scale, *to.value_scale = *from.value_scale;
  }
};

// Calls body(N{}, Stored{}): what to compute in, and how KV is stored.
template <class Body>
void with_stored(Format format, const Body& body) {
  if (format == Format::kFloat32) return body(Float32{}, Float32{});
  if (format == Format::kInt16) return body(Int16{}, Int16{});
  if (format == Format::kFloat8) return body(Int16{}, Float8{});
  throw UnknownFormat{};
}

// Norms one head of a query or key, turns it to its position, and rounds it. Returns its scale.
template <class N>
float turn_head(const float* head, const Attention& layer, Norm norm, const float* turn, typename N::Element* to) {
  const int dim = layer.head_dim, half = layer.rotary_pairs;
  const NormedRow x(head, dim, norm);
  alignas(kCacheLine) float turned[kMaxHeadDim];
  x.read(0, dim, turned);
  for (int i = 0; i < half; i += kLanes) {
    const Floats a = x.at(i), b = x.at(half + i);
    const Floats cos = load_first(turn + i, half - i), sin = load_first(turn + half + i, half - i);
    store_first(turned + i, half - i, a * cos - b * sin);
    store_first(turned + half + i, half - i, b * cos + a * sin);
  }
  const float scale = N::scale(turned, dim);
  round_group<N>(turned, dim, scale, to);
  return scale;
}

template <class N>
void store_token(const Op& op, const Token& token, int head, Rows turns) {
  const Attention& layer = op.attention;
  const int dim = layer.head_dim;
  const auto cell = HeadKv<N>(layer, head).cell(token.place(token.position));
  const float* key = op.input[token.input_row] + (layer.heads + head) * dim;

  alignas(kCacheLine) typename N::Element rounded[kMaxHeadDim];
  *cell.key_scale = turn_head<N>(key, layer, layer.k_norm, turns[token.input_row], rounded);
  LS_UNROLL
  for (int d = 0; d < dim; d += N::kPerWord) std::memcpy(cell.key + d * kStrip, rounded + d, HeadKv<N>::kWordBytes);

  alignas(kCacheLine) float value[kMaxHeadDim];
  NormedRow(key + layer.kv_heads * dim, dim, Norm{}).read(0, dim, value);
  if (layer.value_norm) {
    const float scale = 1 / std::sqrt(sum_of_squares(value, dim) / dim + layer.k_norm.eps);
    for (int d = 0; d < dim; d += kLanes) store(value + d, load(value + d) * scale);
  }
  *cell.value_scale = N::scale(value, dim);
  round_group<N>(value, dim, *cell.value_scale, rounded);
  LS_UNROLL
  for (int d = 0; d < dim; ++d) cell.value[d * N::kPerWord] = rounded[d];
}

void store_kv(Pool& pool, const Op& op, const std::vector<Token>& tokens, Rows turns) {
  const Attention& layer = op.attention;
  const int count = static_cast<int>(tokens.size());
  const int parts = std::max(ceil_div(count, 2 * kStrip), std::min(ceil_div(count, 4), pool.threads()));
  const auto store_one = layer.kv_format == Format::kFloat32  ? store_token<Float32>
                         : layer.kv_format == Format::kInt16  ? store_token<Int16>
                         : layer.kv_format == Format::kFloat8 ? store_token<Float8>
                                                              : throw UnknownFormat{};
  pool.run(layer.kv_heads * parts, [&](int task, int) {
    const int head = task / parts, part = task % parts;
    const int first = cut(count, parts, part), end = cut(count, parts, part + 1);
    for (int i = first; i < end; ++i) {
      const float* key = op.input[tokens[i].input_row] + (layer.heads + head) * layer.head_dim;
      prefetch(key, layer.head_dim * sizeof(float));
      prefetch(key + layer.kv_heads * layer.head_dim, layer.head_dim * sizeof(float));
    }
    for (int i = first; i < end; ++i) store_one(op, tokens[i], head, turns);
  });
}

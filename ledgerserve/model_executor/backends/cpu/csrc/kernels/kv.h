// How KV is stored, and the operation that stores it.
//
// A layer's pool is [kv head][strip], and a strip holds kStrip neighbouring places: first their keys, transposed to
// [head_dim][kStrip] so that a lane is a position, then their values as [kStrip][head_dim]. Pages play no part here.

constexpr int kMaxHeadDim = 256;

// An element is a float, or a half as uint16_t.
LS_INLINE Floats load_kv(const float* from) { return load(from); }
LS_INLINE Floats load_kv(const uint16_t* from) { return from_halves(load<Halves>(from)); }

LS_INLINE void round_kv(const float* from, int count, float* to) { std::copy_n(from, count, to); }

LS_INLINE void round_kv(const float* from, int count, uint16_t* to) {
  const Floats limit = splat(65504);
  for (int i = 0; i < count; i += kLanes) {
    const Floats saturated = max(-limit, -max(-limit, -load_first(from + i, count - i)));
    store_first(to + i, count - i, to_halves(saturated));
  }
}

template <class Element>
struct HeadKv {
  Element* data;
  int dim;

  HeadKv(const Attention& layer, int head) : dim(layer.head_dim) {
    data = reinterpret_cast<Element*>(layer.kv) + int64_t{head} * layer.strips * strip_elements();
  }
  HeadKv(Element* data, int dim) : data(data), dim(dim) {}

  int strip_elements() const { return 2 * kStrip * dim; }
  Element* strip(int64_t index) const { return data + index * strip_elements(); }
  Element* key(int64_t place) const { return strip(place / kStrip) + place % kStrip; }  // Its stride is kStrip.
  Element* value(int64_t place) const { return strip(place / kStrip) + (kStrip + place % kStrip) * dim; }
};

// Norms one head of a query or key, turns it to its position, and scales it.
void turn_head(const float* head, int dim, Norm norm, const float* turn, float scale, float* to) {
  const NormedRow x(head, dim, norm);
  const int half = dim / 2;
  for (int i = 0; i < half; i += kLanes) {
    const Floats a = x.at(i), b = x.at(half + i);
    const Floats cos = load_first(turn + i, half - i), sin = load_first(turn + half + i, half - i);
    store_first(to + i, half - i, (a * cos - b * sin) * scale);
    store_first(to + half + i, half - i, (b * cos + a * sin) * scale);
  }
}

template <class Element>
void store_token(const Op& op, const Token& token, int head, Rows turns) {
  const Attention& layer = op.attention;
  const int dim = layer.head_dim;
  const HeadKv<Element> kv(layer, head);
  const int64_t place = token.place(token.position);
  const float* key = op.input[token.input_row] + (layer.heads + head) * dim;

  float turned[kMaxHeadDim];
  Element rounded[kMaxHeadDim];
  turn_head(key, dim, layer.k_norm, turns[token.input_row], 1, turned);
  round_kv(turned, dim, rounded);
  Element* to = kv.key(place);
  for (int i = 0; i < dim; ++i) to[i * kStrip] = rounded[i];
  round_kv(key + layer.kv_heads * dim, dim, kv.value(place));
}

void store_kv(Pool& pool, const Op& op, const std::vector<Token>& tokens, Rows turns) {
  const int count = static_cast<int>(tokens.size()), parts = ceil_div(count, 2 * kStrip);
  const auto store_one = op.attention.kv_format == Format::kFloat32 ? store_token<float> : store_token<uint16_t>;
  pool.run(op.attention.kv_heads * parts, [&](int task, int) {
    const int head = task / parts, part = task % parts;
    for (int i = cut(count, parts, part); i < cut(count, parts, part + 1); ++i) store_one(op, tokens[i], head, turns);
  });
}

// How matrices are stored, and the two operations that need no more than that: packing and embedding.
//
// A matrix is a sequence of panels. A panel holds two vectors of outputs, for all inputs: 2 * kLanes neighbours, or the
// same kLanes outputs of the gate and of the up half. It is a sequence of steps, each a vector for its first half and
// one for its second, in which a lane belongs to one output:
//
//   float32, float16   a step is one input
//   bfloat16           a step is two inputs, in the low and high half of each lane; a shift or a mask widens them
//   int8               a step is four inputs, and each 16 steps follow one vector of two bfloat16 scales a lane
//
// Inputs and outputs are padded with zeros.

constexpr int kRun = 16;    // Inputs that the float kernels take at a time.
constexpr int kGroup = 64;  // Inputs that share an int8 scale.
constexpr int kGroupVectors = kGroup / kLanes;
constexpr int kGroupBytes = kGroup * kPair + sizeof(Words);

constexpr int element_bytes(Format format) { return format == Format::kFloat32 ? 4 : 2; }

// Where the weights for `inputs` inputs end, counted from the start of a panel.
constexpr size_t panel_bytes(Format format, int inputs) {
  if (format == Format::kInt8) return size_t{kGroupBytes} * ceil_div(inputs, kGroup);
  return size_t{kPair} * element_bytes(format) * round_up(inputs, kRun);
}

int panel_outputs(const Matrix& m) { return m.gated ? kLanes : kPair; }
int panel_count(const Matrix& m) { return ceil_div(m.outputs, panel_outputs(m)); }
char* panel_at(const Matrix& m, int panel) { return m.data + panel * panel_bytes(m.format, m.inputs); }
size_t matrix_bytes(const Matrix& m) { return panel_count(m) * panel_bytes(m.format, m.inputs); }

LS_INLINE Floats low_bfloats(Words pairs) { return Floats(pairs << 16); }
LS_INLINE Floats high_bfloats(Words pairs) { return Floats(pairs & 0xffff0000); }

// The weights of one input, for one half of a panel.
template <Format kFormat>
LS_INLINE Floats load_weights(const char* panel, int input, int half) {
  if constexpr (kFormat == Format::kFloat32) {
    return load(panel + (2 * input + half) * sizeof(Floats));
  } else if constexpr (kFormat == Format::kFloat16) {
    return from_halves(load<Halves>(panel + (2 * input + half) * sizeof(Halves)));
  } else {
    const Words pairs = load<Words>(panel + (input / 2 * 2 + half) * sizeof(Words));
    return input % 2 ? high_bfloats(pairs) : low_bfloats(pairs);
  }
}

template <int kDistance = kLanes / 2>
LS_INLINE Floats hadamard_lanes(Floats v) {
  const Floats signs = (lane_numbers() & kDistance) != 0 ? splat(-1) : splat(1);
  v = fma(v, signs, swap_lanes<kDistance>(v));
  if constexpr (kDistance > 1) v = hadamard_lanes<kDistance / 2>(v);
  return v;
}

// The values that share an int8 scale. Weights and activations are both rotated before they are rounded. That keeps
// their dot products, and spreads an outlier over the group, where it would have taken the whole range for itself.
struct Group64 {
  Floats vectors[kGroupVectors];

  // The Walsh-Hadamard transform. Done twice, it multiplies by kGroup.
  LS_INLINE void rotate() {
    LS_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) vectors[i] = hadamard_lanes(vectors[i]);
    LS_UNROLL
    for (int distance = 1; distance < kGroupVectors; distance *= 2) {
      LS_UNROLL
      for (int i = 0; i < kGroupVectors; ++i) {
        if (i & distance) continue;
        const Floats a = vectors[i], b = vectors[i + distance];
        vectors[i] = a + b;
        vectors[i + distance] = a - b;
      }
    }
  }

  // The scale at which the largest value becomes 127. After a rotation, it is NaN if any value was.
  LS_INLINE float scale() const {
    Floats largest = splat(1e-12f);
    LS_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) largest = max(largest, Floats(Words(vectors[i]) & 0x7fffffff));
    return max_lanes(largest)[0] * (1.0f / 127);
  }

  // Writes round(value / scale) + offset as bytes, and returns the sum without the offsets.
  LS_INLINE float round(float scale, int offset, void* to) const {
    const Floats inverse = splat(1 / scale);
    Floats sum{};
    LS_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      const Floats rounded = fma(vectors[i], inverse, splat(kRounder));
      store(static_cast<char*>(to) + i * kLanes, __builtin_convertvector(Words(rounded) + offset, Bytes));
      sum += rounded - kRounder;
    }
    return sum_lanes(sum)[0];
  }
};

// Copies one output's weights between a plain row and its lane of a panel, in units of kUnit bytes.
template <size_t kUnit>
LS_INLINE void to_lane(const char* row, size_t bytes, char* panel, int lane) {
  char* to = panel + lane * kUnit;
  for (size_t i = 0; i < bytes / kUnit; ++i) std::memcpy(to + i * kPair * kUnit, row + i * kUnit, kUnit);
  if (bytes % kUnit) std::memcpy(to + bytes / kUnit * kPair * kUnit, row + bytes / kUnit * kUnit, bytes % kUnit);
}

Floats load_source(const char* row, Format format, int i, int count) {
  if (format == Format::kFloat32) return load_first(reinterpret_cast<const float*>(row) + i, count - i);
  const Halves bits = load_first<Halves>(reinterpret_cast<const uint16_t*>(row) + i, count - i);
  return format == Format::kFloat16 ? from_halves(bits) : low_bfloats(__builtin_convertvector(bits, Words));
}

// A group's scale for a lane of the panel: first halves in the low 16 bits, second halves in the high.
constexpr int scale_offset(int lane) { return lane % kLanes * 4 + lane / kLanes * 2; }

void quantize_to_lane(const char* row, Format format, int inputs, char* panel, int lane) {
  for (int first = 0; first < inputs; first += kGroup, panel += kGroupBytes) {
    Group64 group;
    LS_UNROLL
    for (int i = 0; i < kGroupVectors; ++i) {
      group.vectors[i] = load_source(row, format, first + i * kLanes, inputs) * (1.0f / kGroup);
    }
    group.rotate();
    const float exact = group.scale();
    const uint32_t scale = (load<uint32_t>(&exact) + 0xffff) & 0xffff0000;  // Rounded up, so that nothing passes 127.
    char bytes[kGroup];
    group.round(load<float>(&scale), kInt8Offset, bytes);
    store(panel + scale_offset(lane), static_cast<uint16_t>(scale >> 16));
    to_lane<4>(bytes, kGroup, panel + sizeof(Words), lane);
  }
}

// The matrix's memory starts as zeros. Unless it is int8, it has the format of the source.
void pack(Pool& pool, const Source& source, const Matrix& m) {
  const size_t row_bytes = size_t(m.inputs) * element_bytes(source.format);
  pool.run(panel_count(m), [&](int index, int) {
    char* panel = panel_at(m, index);
    for (int lane = 0; lane < kPair; ++lane) {
      const int output = index * panel_outputs(m) + lane % panel_outputs(m);
      if (output >= m.outputs) continue;
      const void* half = m.gated && lane >= kLanes ? source.up : source.weight;
      const char* row = static_cast<const char*>(half) + output * row_bytes;
      if (m.format == Format::kInt8) {
        quantize_to_lane(row, source.format, m.inputs, panel, lane);
      } else if (m.format == Format::kFloat16) {
        to_lane<2>(row, row_bytes, panel, lane);
      } else {
        to_lane<4>(row, row_bytes, panel, lane);
      }
    }
  });
}

template <Format kFormat>
void read_lane(const char* panel, int lane, int inputs, float* row) {
  for (int i = 0; i < inputs; ++i) row[i] = load_weights<kFormat>(panel, i, lane / kLanes)[lane % kLanes];
}

template <>
void read_lane<Format::kInt8>(const char* panel, int lane, int inputs, float* row) {
  for (int first = 0; first < inputs; first += kGroup, panel += kGroupBytes) {
    const uint32_t scale = uint32_t{load<uint16_t>(panel + scale_offset(lane))} << 16;
    float values[kGroup];
    for (int i = 0; i < kGroup; ++i) {
      const char byte = panel[sizeof(Words) + (i / 4 * kPair + lane) * 4 + i % 4];
      values[i] = static_cast<int8_t>(byte - kInt8Offset) * load<float>(&scale);
    }
    Group64 group = load<Group64>(values);
    group.rotate();
    std::memcpy(row + first, &group, std::min(kGroup, inputs - first) * sizeof(float));
  }
}

// Calls body(format), with the format as a compile-time constant.
template <class Body>
LS_INLINE void with_format(Format format, const Body& body) {
  switch (format) {
    case Format::kFloat32:
      return body(std::integral_constant<Format, Format::kFloat32>{});
    case Format::kFloat16:
      return body(std::integral_constant<Format, Format::kFloat16>{});
    case Format::kBfloat16:
      return body(std::integral_constant<Format, Format::kBfloat16>{});
    case Format::kInt8:
      return body(std::integral_constant<Format, Format::kInt8>{});
  }
}

void embed(Pool& pool, const Op& op, const int32_t* ids, int rows) {
  const Matrix& table = op.matrix;
  for_each_row(pool, rows, [&](int row) {
    with_format(table.format, [&](auto format) {
      read_lane<format()>(panel_at(table, ids[row] / kPair), ids[row] % kPair, table.inputs, op.result[row]);
    });
  });
}

// The operations on a matrix in any format.

// The gate and up halves of a scattered matrix may differ in their order, so they are two matrices, one after the
// other.
bool is_split(const Matrix& m) { return m.format == Format::kCodes && m.gated && m.layout.scattered; }

size_t matrix_bytes(const Matrix& m);

Matrix gate_half(Matrix m) {
  m.gated = false;
  return m;
}

Matrix up_half(Matrix m) {
  m.gated = false, m.bias = m.up_bias;
  m.data += matrix_bytes(m);
  return m;
}

size_t matrix_bytes(const Matrix& m) {
  if (is_split(m)) return 2 * matrix_bytes(gate_half(m));
  return panel_count(m) * panel_bytes(m) + order_bytes(m.layout);
}

void pack(Pool& pool, const Source& source, const Matrix& m) {
  if (m.format != Format::kCodes) return pack_floats(pool, source, m);
  if (!is_split(m)) return pack_codes(pool, source, m);
  pack_codes(pool, source, gate_half(m));
  pack_codes(pool, {source.up, nullptr, source.format}, up_half(m));
}

void embed(Pool& pool, const Op& op, const int32_t* ids, int rows) {
  auto* read = op.matrix.format == Format::kCodes
                   ? with_codes(op.matrix.layout, [](auto codes, auto) { return &read_coded_row<decltype(codes)>; })
                   : with_numbers(op.matrix.format, [](auto n) { return &read_row<decltype(n)>; });
  for_each_row(pool, rows, [&](int row) { read(op.matrix, ids[row], op.scale, op.result[row]); });
  if (op.adapters) with_factors(op.matrix, [&](auto n) { adapt_embeddings<decltype(n)>(pool, op, ids, rows); });
}

void multiply_parts(Pool& pool, const Op& op, int rows, const Matrix* next) {
  const Matrix& m = op.matrix;
  if (is_split(m)) {
    Op gate = op, up = op;
    gate.matrix = gate_half(m), gate.activation = {}, up.matrix = up_half(m), up.first_output += m.outputs;
    CodedProduct(pool, gate, rows, &up.matrix).run();
    CodedProduct(pool, up, rows, next, true).run();
  } else if (m.format == Format::kCodes) {
    CodedProduct(pool, op, rows, m.rest ? m.rest : next).run();
  } else {
    with_numbers(m.format, [&](auto n) { linear_in<decltype(n)>(pool, op, rows, m.rest ? m.rest : next); });
  }
  if (!m.rest) return;
  // Its outputs replace the padding that was just written. A residual in place has only had zeros added there.
  Op rest = op;
  rest.matrix = *m.rest, rest.result.data += m.outputs, rest.first_output += m.outputs;
  rest.matrix.low_ranks = m.low_ranks, rest.matrix.low_rank_count = m.low_rank_count;
  if (rest.residual.data) rest.residual.data += m.outputs;
  multiply_parts(pool, rest, rows, next);
}

void linear(Pool& pool, const Op& op, int rows, const Matrix* next) {
  if (!op.adapters) return multiply_parts(pool, op, rows, next);
  Op adapted = op;
  adapted.shrunk = with_factors(op.matrix, [&](auto n) { return Shrinker<decltype(n)>(pool, op, rows).run(); });
  multiply_parts(pool, adapted, rows, next);
}

// Sums, products and copies of activations.

void elementwise(Pool& pool, const Op& op, int rows) {
  const float scale = op.factor ? *op.factor : 1;
  for_each_row(pool, rows, [&](int row) {
    const float* x = op.input[row];
    float* to = op.result[row];
    if (op.kind == OpKind::kColumns) {
      std::copy_n(x + op.column, op.width, to);
    } else if (op.kind == OpKind::kJoin) {
      std::copy_n(op.shared[row], op.width - op.column, std::copy_n(x, op.column, to));
    } else {
      const float* y = op.residual[row];
      const bool adds = op.kind == OpKind::kAdd;
      for (int i = 0, width = op.width; i < width; i += kLanes) {
        const Floats a = load(x + i), b = load(y + i);
        store(to + i, adds ? (a + b) * scale : a * b);
      }
    }
  });
}

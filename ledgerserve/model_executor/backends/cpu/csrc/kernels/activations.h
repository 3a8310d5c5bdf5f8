// The functions that a product's outputs may pass through. architectures/layers.py defines them. Each keeps a NaN.

LS_INLINE Floats at_most(Floats x, float limit) { return x > limit ? splat(limit) : x; }

// max(x, 0) - |x| * P(X > |x|), within 1e-6. The polynomial is a fit to that probability's logarithm.
LS_INLINE Floats gelu(Floats x) {
  const Floats size = at_most(max(x, -x), 12);
  Floats p = splat(-4.88117256e-4f);
  p = fma(p, size, splat(7.19880549e-3f));
  p = fma(p, size, splat(-5.21468026e-2f));
  p = fma(p, size, splat(-4.59595712e-1f));
  p = fma(p, size, splat(-1.15100058f));
  return fma(-size, exp2(fma(p, size, splat(-1))), max(Floats{}, x));
}

// Not inlined: it would take registers from every product.
LS_NOINLINE Floats activate(const Activation& f, Floats x) {
  switch (f.kind) {
    case ActivationKind::kNone:
      break;
    case ActivationKind::kSilu:
      return silu(x);
    case ActivationKind::kGeluTanh:  // (1 + tanh(y)) / 2 is sigmoid(2 * y).
      return times_sigmoid(x, x * fma(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case ActivationKind::kGelu:
      return gelu(x);
    case ActivationKind::kQuickGelu:
      return times_sigmoid(x, x * 1.702f);
    case ActivationKind::kRelu2:
      return max(Floats{}, x) * x;
    case ActivationKind::kCapped:
      return capped(x, f.limit);
    case ActivationKind::kClampedSilu:
      x = at_most(x, f.limit);
      return times_sigmoid(x, x * f.slope);
  }
  return x;
}

LS_INLINE Floats activate(const Activation& f, Floats gate, Floats up) {
  if (f.kind == ActivationKind::kSilu) return silu(gate) * up;
  if (f.kind == ActivationKind::kClampedSilu) up = max(splat(-f.limit), at_most(up, f.limit)) + 1.0f;
  return activate(f, gate) * up;
}

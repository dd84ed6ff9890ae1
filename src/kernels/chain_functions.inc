// The steps of a chain that are functions of x alone, for one number or for a vector of them. It is
// included once per instruction set, like philox_rounds.inc.
//
// Calls `each(function)`. `Math::below(x, y, a, b)` is `x < y ? a : b`. A NaN stays one.
template <typename Math, typename Each>
DROPCAST_CHAIN_INLINE void apply_function(const ChainStep& step, const Each& each) {
  using X = decltype(Math::of(0));
  const X a = Math::of(step.a);
  const X b = Math::of(step.b);
  const X c = Math::of(step.c);
  const X zero = Math::of(0);
  const X half = Math::of(0.5F);
  const X one = Math::of(1);
  const auto clamp = [](X x, X low, X high) {
    const X raised = Math::below(x, low, low, x);
    return Math::below(high, raised, high, raised);
  };
  const auto sigmoid = [=](X x) { return one / (one + Math::exp(zero - x)); };
  switch (step.kind) {
    case StepKind::kScale:
      return each([=](X x) { return x * a + b; });
    case StepKind::kQuotient:
      return each([=](X x) { return x / a; });
    case StepKind::kClamp:
      return each([=](X x) { return clamp(x, a, b); });
    case StepKind::kLeakyRelu:
      return each([=](X x) { return Math::below(x, zero, x * a, x); });
    case StepKind::kElu:
      return each([=](X x) { return Math::below(x, zero, a * Math::expm1(x * c), x * b); });
    case StepKind::kGelu:
      return each([=](X x) { return x * (half + half * Math::erf(x * Math::of(0.70710678F))); });
    case StepKind::kTanhGelu:
      // (1 + tanh(y)) / 2 is sigmoid(2 y).
      return each([=](X x) {
        return x * sigmoid(x * (Math::of(1.59576912F) + Math::of(0.0713548163F) * x * x));
      });
    case StepKind::kSilu:
      return each([=](X x) { return x * sigmoid(x); });
    case StepKind::kSigmoid:
      return each(sigmoid);
    case StepKind::kTanh:
      return each([=](X x) { return Math::tanh(x); });
    case StepKind::kHardSwish:
      return each([=](X x) { return x * clamp(x * Math::of(1.0F / 6) + half, zero, one); });
    default:
      return;
  }
}

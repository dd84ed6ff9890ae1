// Functions of a vector of floats. It is included once per instruction set, after Highway's math.

using Floats = hn::CappedTag<float, 16>;
using X = hn::Vec<Floats>;
constexpr Floats kFloats;

struct VectorMath {
  static HWY_INLINE X of(float x) { return hn::Set(kFloats, x); }
  static HWY_INLINE X below(X x, X y, X a, X b) { return hn::IfThenElse(hn::Lt(x, y), a, b); }
  /// Highway's functions take no larger argument, and promise nothing of a NaN.
  static HWY_INLINE X capped(X x) { return hn::Min(x, of(104)); }
  static HWY_INLINE X or_nan(X x, X y) { return hn::IfThenElse(hn::IsNaN(x), x, y); }
  /// In half the steps of Highway's, since it gives no subnormal numbers. It is within 2e-7.
  static HWY_INLINE X exp(X x) {
    const X within = hn::Clamp(x, of(-88), of(89));
    // Adding this rounds to a whole number, which the low bits then hold as an exponent.
    const X rounder = of(0x1.8p23F + 127);
    const X shifted = hn::MulAdd(within, of(1.44269504F), rounder);
    const X power = shifted - rounder;
    const X rest =
        hn::MulAdd(power, of(2.12194440e-4F), hn::MulAdd(power, of(-0.693359375F), within));
    X sum = of(0.0013814613F);
    for (const float term : {0.0083687098F, 0.041668387F, 0.16666521F, 0.49999993F, 1.0F, 1.0F})
      sum = hn::MulAdd(sum, rest, of(term));
    const auto bits = hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted);
    return or_nan(x, sum * hn::BitCast(kFloats, hn::ShiftLeft<23>(bits)));
  }
  static HWY_INLINE X expm1(X x) { return or_nan(x, hn::Expm1(kFloats, capped(x))); }
  static HWY_INLINE X tanh(X x) { return or_nan(x, hn::Tanh(kFloats, x)); }
  /// Abramowitz and Stegun's 7.1.26, which is within 1.5e-7.
  static HWY_INLINE X erf(X x) {
    const X t = of(1) / hn::MulAdd(of(0.3275911F), hn::Abs(x), of(1));
    X sum = of(1.061405429F);
    for (const float term : {-1.453152027F, 1.421413741F, -0.284496736F, 0.254829592F})
      sum = hn::MulAdd(sum, t, of(term));
    return hn::CopySign(hn::NegMulAdd(sum * t, exp(hn::Neg(x * x)), of(1)), x);
  }
};

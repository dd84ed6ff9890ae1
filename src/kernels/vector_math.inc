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
  /// These two are minimax fits, whose relative error is under 4e-7 with rounding.
  static HWY_INLINE X tanh(X x) {
    return odd_ratio<5>(x, 9, {1.3354681e-8F, 2.0609097e-5F, 0.0034955891F, 0.13381027F, 1},
                        {7.776567e-7F, 0.00032856365F, 0.025876986F, 0.46714342F, 1});
  }
  static HWY_INLINE X erf(X x) {
    return odd_ratio<6>(
        x, 4, {1.9867825e-6F, 0.00028456684F, 0.0038833695F, 0.053101823F, 0.19354561F, 1.1283791F},
        {3.7420225e-5F, 0.0011855781F, 0.015207301F, 0.11535023F, 0.5048579F, 1});
  }

 private:
  /// x times a ratio of polynomials in its square. It stays within 1, which it is from `end` on.
  template <size_t kTerms>
  static HWY_INLINE X odd_ratio(X x, float end, const std::array<float, kTerms>& above,
                                const std::array<float, kTerms>& under) {
    const X square = x * x;
    X top = of(above[0]);
    X bottom = of(under[0]);
    for (size_t i = 1; i < kTerms; ++i) {
      top = hn::MulAdd(top, square, of(above[i]));
      bottom = hn::MulAdd(bottom, square, of(under[i]));
    }
    const X ratio = x * top / bottom;
    const auto is_level = hn::Or(hn::Ge(square, of(end * end)), hn::Gt(hn::Abs(ratio), of(1)));
    return hn::IfThenElse(is_level, hn::CopySignToAbs(of(1), x), ratio);
  }
};

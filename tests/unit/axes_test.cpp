#include <gtest/gtest.h>

#include <random>

#include "axes/probe.h"
#include "axes/signature.h"
#include "dropcast/error.h"
#include "net.h"

namespace dropcast {
namespace {

/// The number in random factors, with some ones among them.
Shape factorise(int64_t n, std::mt19937& chance) {
  Shape shape;
  while (n > 1) {
    const auto factor = 1 + static_cast<int64_t>(chance() % n);
    if (n % factor != 0) continue;
    shape.push_back(factor);
    n /= factor;
  }
  return shape;
}

// A tensor that holds each element's row shows where the rows really go.
TEST(Axes, AReshapePutsTheRowsWhereItIsSaidTo) {
  std::mt19937 chance(1);
  int n_followed = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const auto n_rows = 2 + static_cast<int64_t>(chance() % 3);
    const Shape from = factorise(72, chance);
    const Shape to = factorise(72, chance);
    for (const Layout layout :
         possible_layouts(from, static_cast<int64_t>(chance() % from.size()), n_rows)) {
      const auto row_numbers = [&](const Shape& shape, Layout where) {
        Shape one = shape;
        one[where.axis] /= n_rows;
        return where.from_rows(at::arange(n_rows)
                                   .view(with_rows(n_rows, Shape(one.size(), 1)))
                                   .expand(with_rows(n_rows, one)));
      };
      std::vector<Layout> expected;
      for (int64_t axis = 0; axis < std::ssize(to); ++axis) {
        for (const Layout other : possible_layouts(to, axis, n_rows)) {
          if (row_numbers(from, layout).reshape(to).equal(row_numbers(to, other)))
            expected.push_back(other);
        }
      }
      ASSERT_EQ(follow_reshape(from, layout, n_rows, to), expected);
      n_followed += expected.empty() ? 0 : 1;
    }
  }
  EXPECT_GT(n_followed, 200);
}

TEST(Axes, OneHugeValueDoesNotMakeOthersAgree) {
  const at::Tensor a = at::tensor({0.5F, -0.2F, -1e9F});
  EXPECT_TRUE(agree(a * 1.000001, a));
  EXPECT_FALSE(agree(a + 0.01, a));
}

TEST(Axes, AnOpWithoutARuleIsProbedWhateverTheRowsHold) {
  const at::Tensor blank = at::zeros({2, 4, 4});
  const auto trace = [](int64_t first_axis) {
    return Net().drop().then("diagonal", {number(0), number(first_axis), number(2)});
  };
  EXPECT_EQ(trace(1).analysis(blank).runs_alone, "");
  EXPECT_EQ(trace(1).analysis(blank).outputs[0].row_shape, Shape{4});
  EXPECT_THROW(trace(0).analysis(blank), InputError);
}

}  // namespace
}  // namespace dropcast

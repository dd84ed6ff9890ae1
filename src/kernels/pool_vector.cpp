#include "kernels/pool_vector.h"

#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/pool_vector.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;

/// Makes one vector of channels from `load(offset)` at each pixel of a window.
template <typename Load>
HWY_INLINE hn::Vec<Floats> pool_window(int64_t n_down, int64_t n_across, int64_t line,
                                       int64_t pixel, float least, const Load& load) {
  const Floats floats;
  auto best = hn::Set(floats, least);
  auto has_nan = hn::MaskFalse(floats);
  const auto take = [&](hn::Vec<Floats> a, hn::Vec<Floats> b) HWY_ATTR {
    best = hn::Max(best, hn::Max(a, b));
    has_nan = hn::Or(has_nan, hn::IsEitherNaN(a, b));
  };
  if (n_down == 2 && n_across == 2) {
    take(load(0), load(pixel));
    take(load(line), load(line + pixel));
  } else {
    for (int64_t y = 0; y < n_down; ++y) {
      for (int64_t x = 0; x < n_across; ++x) take(load(y * line + x * pixel), best);
    }
  }
  return hn::IfThenElse(has_nan, hn::NaN(floats), best);
}

void pool_images(const Pool& given, Range images, const float* input, float* output) {
  const Pool pool = given;  // A copy, which the stores can't alias.
  const Floats floats;
  const auto n_lanes = static_cast<int64_t>(hn::Lanes(floats));
  const int64_t n_channels = pool.n_channels;
  const int64_t line = pool.input_size[1] * n_channels;
  const float least = pool.has_relu ? 0 : -INFINITY;
  const auto window = [&](int axis, int64_t position) {
    const int64_t begin = position * pool.stride[axis] - pool.padding[axis];
    return Range{begin, begin + pool.window[axis]}.overlap({0, pool.input_size[axis]});
  };
  output += images.begin * pool.output_size[0] * pool.output_size[1] * n_channels;
  for (int64_t image = images.begin; image < images.end; ++image) {
    for (int64_t y = 0; y < pool.output_size[0]; ++y) {
      const Range down = window(0, y);
      for (int64_t x = 0; x < pool.output_size[1]; ++x, output += n_channels) {
        const Range across = window(1, x);
        const float* corner =
            input + (image * pool.input_size[0] + down.begin) * line + across.begin * n_channels;
        int64_t c = 0;
        for (; c + n_lanes <= n_channels; c += n_lanes) {
          const auto load = [&](int64_t offset)
                                HWY_ATTR { return hn::LoadU(floats, corner + offset + c); };
          hn::StoreU(pool_window(down.size(), across.size(), line, n_channels, least, load), floats,
                     output + c);
        }
        if (c == n_channels) continue;
        const auto load = [&](int64_t offset) HWY_ATTR {
          return hn::LoadN(floats, corner + offset + c, n_channels - c);
        };
        hn::StoreN(pool_window(down.size(), across.size(), line, n_channels, least, load), floats,
                   output + c, n_channels - c);
      }
    }
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(pool_images);

void max_pool(const Pool& pool, Range images, const float* input, float* output) {
  HWY_DYNAMIC_DISPATCH(pool_images)(pool, images, input, output);
}

}  // namespace dropcast
#endif

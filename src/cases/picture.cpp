#include "cases/picture.h"

#include "results/pictures.h"

namespace dropcast {
namespace {

constexpr int64_t kPanelPixels = 160;
constexpr int64_t kPanelGap = 4;

}  // namespace

at::Tensor CasePicture::planes_of(Range slab, const at::Tensor& prediction,
                                  const at::Tensor& entropy) const {
  const Regrid& grid = case_.grid;
  const at::Tensor image = grid.to_own(slab, [&](Range depths) {
    return case_.image.slice(0, 0, 1).slice(1 + grid.slab_axis(), depths.begin, depths.end);
  })[0];
  // Of several labels, the last that is there shows.
  const auto classes = [&](const at::Tensor& maps) {
    return (maps.flatten(1).clamp_min(0) * at::arange(1, maps.size(0) + 1, at::kFloat).unsqueeze(1))
        .amax(0);
  };
  const at::Tensor truth =
      case_.labels.defined() ? case_.labels.slice(1, slab.begin, slab.end) : prediction;
  return at::stack({classes(prediction), classes(truth), entropy.amax(0), image.flatten()})
      .unflatten(1, image.sizes());
}

void CasePicture::add(Range slab, const at::Tensor& prediction, const at::Tensor& entropy) {
  const Shape& shape = case_.grid.own_shape();
  if (!is_volume()) {
    const int64_t step = ceil_div(std::ranges::max(shape), 4 * kPanelPixels);
    kept_.push_back(planes_of(slab, prediction, entropy)
                        .slice(1, round_up(slab.begin, step) - slab.begin, {}, step)
                        .slice(2, 0, {}, step)
                        .slice(3, 0, {}, step)
                        .clone());
    return;
  }
  const auto by_slice = [&](const at::Tensor& maps) {
    return maps.unflatten(1, {slab.size(), -1});
  };
  const at::Tensor totals = by_slice(entropy).sum(Shape{0, 2});
  if (totals.max().item<double>() <= most_entropy_) return;
  most_entropy_ = totals.max().item<double>();
  const auto depth = totals.argmax().item<int64_t>();
  kept_ = {planes_of({slab.begin + depth, slab.begin + depth + 1},
                     by_slice(prediction).select(1, depth), by_slice(entropy).select(1, depth))};
}

at::Tensor CasePicture::to_panels(at::Tensor planes) const {
  const int64_t thin_axis = planes.size(3) == 1 ? 3 : 1;
  planes = planes.squeeze(thin_axis);
  std::array lengths{static_cast<double>(planes.size(1)), static_cast<double>(planes.size(2))};
  if (case_.space) {
    const at::Tensor spacing = case_.space->spacing();
    lengths[0] *= spacing[thin_axis == 1 ? 1 : 2].item<double>();
    lengths[1] *= spacing[thin_axis == 1 ? 0 : 1].item<double>();
    planes = planes.flip(1);
  }
  const Shape size = collect(lengths, [&](double length) {
    return std::max(1L, std::lround(kPanelPixels * length / std::ranges::max(lengths)));
  });
  planes = at::_upsample_nearest_exact2d(planes.unsqueeze(0), size)[0];
  const int64_t spare_lines = kPanelPixels - size[0];
  const int64_t spare = kPanelPixels - size[1];

  const at::Tensor ends = planes[3].quantile(at::tensor({0.01F, 0.99F}));
  const at::Tensor grey = ((planes[3] - ends[0]) / (ends[1] - ends[0]).clamp_min(1e-30))
                              .clamp(0, 1)
                              .mul(255)
                              .expand({3, -1, -1});
  const auto tinted = [&](const at::Tensor& classes) {
    const at::Tensor colours =
        class_colours().index({classes.to(at::kLong) % 256}).permute({2, 0, 1});
    return at::lerp(grey, colours.to(at::kFloat), (classes > 0) * 0.65F);
  };
  // From black through red and yellow to white.
  const at::Tensor doubt = (planes[2] / std::log(pixels_.n_classes())).clamp(0, 1);
  const at::Tensor heat = (3 * doubt - at::arange(3).view({3, 1, 1})).clamp(0, 1) * 255;
  Tensors panels{grey, tinted(planes[0]), tinted(planes[1]),
                 at::lerp(grey * 0.6, heat, (4 * doubt).clamp_max(1))};
  if (!case_.labels.defined()) panels.erase(panels.begin() + 2);
  return at::constant_pad_nd(at::stack(panels), {spare / 2, spare - spare / 2, spare_lines / 2,
                                                 spare_lines - spare_lines / 2});
}

at::Tensor CasePicture::draw() const {
  const at::Tensor panels = at::constant_pad_nd(to_panels(at::cat(kept_, 1)), {0, kPanelGap}, 255);
  return panels.permute({2, 0, 3, 1}).flatten(1, 2).round().to(at::kByte);
}

}  // namespace dropcast

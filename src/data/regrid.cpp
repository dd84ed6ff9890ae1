#include "data/regrid.h"

#include <boost/algorithm/string/case_conv.hpp>

#include "support/errors.h"

namespace dropcast {
namespace {

/// The values at those places along an axis. Beyond its ends they are those of the border.
at::Tensor interpolate(const at::Tensor& values, int64_t axis, at::Tensor places) {
  const int64_t last = values.size(axis) - 1;
  places = places.clamp(0, last);
  const at::Tensor below = places.to(at::kLong);
  const at::Tensor share = (places - below).to(values.scalar_type());
  return values.index_select(axis, below)
      .lerp_(values.index_select(axis, (below + 1).clamp_max(last)),
             share.view(with_rows(-1, Shape(values.dim() - 1 - axis, 1))));
}

void standardise(const at::Tensor& values, bool skips_zeros) {
  const at::Tensor is_counted = skips_zeros ? values != 0 : at::Tensor();
  const at::Tensor counted = skips_zeros ? values.masked_select(is_counted) : values;
  if (counted.numel() == 0) return;
  const auto [deviation, mean] = at::std_mean(counted, /*unbiased=*/false);
  values.sub_(mean).div_(deviation.masked_fill(deviation == 0, 1));
  if (skips_zeros) values.mul_(is_counted);
}

}  // namespace

Regrid::Regrid(const Shape& shape, const std::optional<VoxelSpace>& space,
               const ReadSettings& settings)
    : is_reversed_(space.has_value()), own_shape_(shape) {
  if (!space && (!settings.orientation.empty() || !settings.spacing.empty()))
    refuse("--orientation and --spacing need volumes that have an affine, as NIfTI files do");
  if (space && !settings.orientation.empty())
    orient(*space, boost::to_upper_copy(settings.orientation));
  model_shape_ = collect(axes_, [&](int64_t axis) { return shape[axis]; });
  if (space && !settings.spacing.empty()) space_out(*space, settings.spacing);
  if (!is_reversed_) return;
  std::ranges::reverse(own_shape_);
  for (int64_t& axis : axes_) axis = 2 - axis;
}

// Each axis takes the world's direction that is closest to it, the clearest case first.
void Regrid::orient(const VoxelSpace& space, const std::string& codes) {
  const auto [left, singular, right] = at::linalg_svd(space.axes() / space.spacing());
  const at::Tensor rotation = left.mm(right);
  const at::Tensor order = rotation.abs().amax(0).argsort(/*stable=*/true, 0, /*descending=*/true);
  for (const at::Tensor& next : order.unbind()) {
    const auto axis = next.item<int64_t>();
    const auto direction = rotation.select(1, axis).abs().argmax().item<int64_t>();
    const std::string letters = std::array{"LR", "PA", "IS"}.at(direction);
    const size_t place = codes.find_first_of(letters);
    axes_[place] = axis;
    is_flipped_.at(place) =
        (rotation[direction][axis].item<double>() > 0) != (codes[place] == letters[1]);
    rotation[direction].zero_();
  }
}

// MONAI's grids share their first voxel only if no corner of the old one lies before it. Else they
// share their middle. With an oblique affine, the rounding of the stored numbers decides that.
bool Regrid::shares_first_voxel(const VoxelSpace& space, const std::vector<double>& spacing) const {
  const at::Tensor signs =
      at::tensor(collect(is_flipped_, [](bool flips) { return flips ? -1.0 : 1.0; }));
  const at::Tensor axes = space.axes().index_select(1, at::tensor(axes_)) * signs;
  const at::Tensor edges =
      at::linalg_cholesky(axes.t().mm(axes), /*upper=*/true) * (at::tensor(model_shape_) - 1);
  return (edges.clamp_max(0).sum(1) / at::tensor(spacing)).min().item<double>() >= -1e-8;
}

void Regrid::space_out(const VoxelSpace& space, std::vector<double> wanted) {
  constexpr double kMostShear = 1e-4;
  constexpr double kSameSpacing = 1e-3;
  const at::Tensor unit = space.axes() / space.spacing();
  if ((unit.t().mm(unit) - at::eye(3, at::kDouble)).abs().max().item<double>() > kMostShear)
    refuse("its axes are not at right angles, which --spacing needs. Resample it beforehand");
  wanted.resize(3, wanted[0]);
  std::array<double, 3> steps{};
  std::array<double, 3> sizes{};
  bool is_same = true;
  for (size_t i = 0; i < 3; ++i) {
    steps[i] = wanted[i] / space.spacing()[axes_[i]].item<double>();
    sizes[i] = std::nearbyint(static_cast<double>(model_shape_[i] - 1) / steps[i] + 1);
    is_same &=
        std::abs(steps[i] - 1) < kSameSpacing && sizes[i] == static_cast<double>(model_shape_[i]);
  }
  if (sizes[0] * sizes[1] * sizes[2] > kMostVoxels) {
    refuse("--spacing would make it [{}], and the limit is {:.0f} voxels", fmt::join(sizes, ", "),
           kMostVoxels);
  }
  if (is_same) return;
  steps_ = steps;
  if (!shares_first_voxel(space, wanted)) {
    for (size_t i = 0; i < 3; ++i)
      origins_[i] = (static_cast<double>(model_shape_[i]) - sizes[i] * steps[i]) / 2;
  }
  model_shape_.assign(sizes.begin(), sizes.end());
}

at::Tensor Regrid::own_order(const at::Tensor& values) const {
  return is_reversed_ ? values.permute({0, 3, 2, 1}) : values;
}

at::Tensor Regrid::to_model(at::Tensor values) const {
  for (size_t i = 0; i < 3; ++i) {
    const int64_t axis = axes_[i];
    const at::Tensor places = at::arange(model_shape_[i], at::kDouble) * steps_[i] + origins_[i];
    if (steps_[i] != 1) {
      values =
          interpolate(values, 1 + axis, is_flipped_[i] ? own_shape_[axis] - 1 - places : places);
    } else if (is_flipped_[i]) {
      values = values.flip(1 + axis);
    }
  }
  return values.permute({0, 1 + axes_[0], 1 + axes_[1], 1 + axes_[2]}).contiguous();
}

at::Tensor Regrid::to_own(Range slab, const std::function<at::Tensor(Range)>& read) const {
  const auto places_for = [&](size_t i, Range own) {
    const at::Tensor index = at::arange(own.begin, own.end, at::kDouble);
    const at::Tensor turned = is_flipped_[i] ? own_shape_[axes_[i]] - 1 - index : index;
    return ((turned - origins_[i]) / steps_[i]).clamp(0, model_shape_[i] - 1);
  };
  const at::Tensor depths = places_for(slab_axis(), slab);
  const Range needed{depths.min().floor().item<int64_t>(), depths.max().ceil().item<int64_t>() + 1};
  at::Tensor values =
      at::movedim(read(needed), {1, 2, 3}, {1 + axes_[0], 1 + axes_[1], 1 + axes_[2]});
  for (size_t i = 0; i < 3; ++i) {
    const int64_t axis = axes_[i];
    if (steps_[i] != 1) {
      values =
          interpolate(values, 1 + axis,
                      axis == 0 ? depths - needed.begin : places_for(i, {0, own_shape_[axis]}));
    } else if (is_flipped_[i]) {
      values = values.flip(1 + axis);
    }
  }
  return values.contiguous();
}

void adjust_intensity(const at::Tensor& row, const ReadSettings& settings) {
  if (!settings.clip.empty()) row.clamp_(settings.clip[0], settings.clip[1]);
  const std::string& kind = settings.own_normalisation;
  if (kind.empty()) return;
  for (const at::Tensor& values :
       kind == "case-joint" || row.dim() < 2 ? Tensors{row} : row.unbind())
    standardise(values, kind == "case-nonzero");
}

}  // namespace dropcast

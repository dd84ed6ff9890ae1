#include "random/augment.h"

#include <boost/algorithm/string.hpp>
#include <charconv>
#include <map>
#include <numbers>

#include "support/errors.h"

namespace dropcast {
namespace {

struct TransformForm {
  std::string usage;
  std::vector<double> defaults;  ///< NaN for a number that must be given.
  std::vector<double> most;
};

const std::map<std::string, TransformForm>& transform_forms() {
  static const std::map<std::string, TransformForm> forms = {
      {"hflip", {"hflip[:P]", {0.5}, {1}}},
      {"vflip", {"vflip[:P]", {0.5}, {1}}},
      {"dflip", {"dflip[:P]", {0.5}, {1}}},
      {"rotate", {"rotate:DEGREES", {NAN}, {360}}},
      {"crop", {"crop:PADDING", {NAN}, {1e5}}},
      {"cutout", {"cutout:HOLES,LENGTH", {NAN, NAN}, {1000, 1e5}}},
      {"noise", {"noise:SIGMA[,CLIP]", {0.1, 1}, {1e30, 1}}},
      {"color-jitter",
       {"color-jitter:BRIGHTNESS,CONTRAST,SATURATION,HUE", {NAN, 0, 0, 0}, {100, 100, 100, 0.5}}}};
  return forms;
}

/// One number for each image, shaped to broadcast against `images`.
at::Tensor per_image(const at::Tensor& values, const at::Tensor& images) {
  return values.view(with_rows(-1, Shape(images.dim() - 1, 1)));
}

at::Tensor to_grey(const at::Tensor& images) {
  if (images.size(1) == 1) return images;
  return 0.2989 * images.narrow(1, 0, 1) + 0.587 * images.narrow(1, 1, 1) +
         0.114 * images.narrow(1, 2, 1);
}

/// Turns each pixel around the hexagon of hues, keeping its largest and smallest channel.
at::Tensor shift_hue(const at::Tensor& images, const at::Tensor& turn) {
  if (images.size(1) == 1) return images;
  const Tensors rgb = images.split(1, 1);
  const at::Tensor top = images.amax(1, true);
  const at::Tensor chroma = top - images.amin(1, true);
  const at::Tensor safe = chroma.masked_fill(chroma == 0, 1);
  const at::Tensor sixths = at::where(
      top == rgb[0], (rgb[1] - rgb[2]) / safe,
      at::where(top == rgb[1], 2 + (rgb[2] - rgb[0]) / safe, 4 + (rgb[0] - rgb[1]) / safe));
  const at::Tensor angle =
      (sixths + 6 * turn + at::arange(5, 0, -2, images.options()).view({3, 1, 1})).remainder(6);
  return top - chroma * at::minimum(angle, 4 - angle).clamp(0, 1);
}

/// The first four draws give the factors, and the ranks of the other four their order.
at::Tensor jitter(at::Tensor images, const at::Tensor& draws,
                  const std::vector<double>& strengths) {
  const at::Tensor order = draws.narrow(1, 4, 4).argsort(/*stable=*/true, 1);
  const auto adjust = [&](int kind, const at::Tensor& x) {
    const double strength = strengths[kind];
    const at::Tensor draw = per_image(draws.select(1, kind), x);
    if (kind == 3) return shift_hue(x, strength * (2 * draw - 1));
    const double least = std::max(0.0, 1 - strength);
    const at::Tensor factor = least + (1 + strength - least) * draw;
    if (kind == 0) return (x * factor).clamp_(0, 1);
    const at::Tensor grey = kind == 1 ? to_grey(x).mean({1, 2, 3}, true) : to_grey(x);
    return (x * factor + grey * (1 - factor)).clamp_(0, 1);
  };
  images = images.clone();
  for (int step = 0; step < 4; ++step) {
    for (int kind = 0; kind < 4; ++kind) {
      if (strengths[kind] == 0) continue;
      const at::Tensor is_due = order.select(1, step) == kind;
      images = at::where(per_image(is_due, images), adjust(kind, images), images);
    }
  }
  return images;
}

/// DeVries and Taylor, 2017: a square of zeros about any pixel, cut off by the edges.
at::Tensor cut_out(at::Tensor images, const at::Tensor& draws, int64_t length) {
  for (int64_t hole = 0; hole < draws.size(1) / 2; ++hole) {
    const auto is_near = [&](int64_t axis) {
      const int64_t size = images.size(axis - 2);
      const at::Tensor centre = (draws.narrow(1, 2 * hole + axis, 1) * size).floor();
      const at::Tensor offset = at::arange(size, draws.options()) - centre + length / 2;
      return (offset >= 0) & (offset < length);
    };
    const at::Tensor is_cut = is_near(0).unsqueeze(2) & is_near(1).unsqueeze(1);
    images = images.masked_fill(is_cut.unsqueeze(1), 0);
  }
  return images;
}

}  // namespace

Transform::Transform(const std::string& spec) : name_(spec.substr(0, spec.find(':'))) {
  const auto form = transform_forms().find(name_);
  if (form == transform_forms().end()) {
    refuse(
        "--augment {} is not a transform. There are: {}", spec,
        fmt::join(collect(transform_forms(), [](const auto& entry) { return entry.second.usage; }),
                  ", "));
  }
  std::vector<std::string> texts;
  if (name_ != spec) boost::split(texts, spec.substr(name_.size() + 1), boost::is_any_of(","));
  numbers_ = form->second.defaults;
  bool is_valid = texts.size() <= numbers_.size();
  for (size_t i = 0; i < numbers_.size(); ++i) {
    if (i < texts.size()) {
      const char* end = texts[i].data() + texts[i].size();
      is_valid &=
          !texts[i].empty() && std::from_chars(texts[i].data(), end, numbers_[i]).ptr == end;
    }
    is_valid &= numbers_[i] >= 0 && numbers_[i] <= form->second.most[i];
    if (name_ == "crop" || name_ == "cutout")
      is_valid &= numbers_[i] >= 1 && numbers_[i] == std::floor(numbers_[i]);
  }
  if (!is_valid) {
    refuse("--augment {} must be {}, with numbers up to {:g}", spec, form->second.usage,
           fmt::join(form->second.most, ", "));
  }
}

int64_t Transform::n_draws() const {
  if (name_ == "noise") return 0;
  if (name_ == "cutout") return 2 * std::lround(numbers_[0]);
  if (name_ == "color-jitter") return 8;
  return name_ == "crop" ? 2 : 1;
}

bool Transform::moves_pixels() const {
  return name_.ends_with("flip") || name_ == "rotate" || name_ == "crop";
}

bool Transform::needs_unit_range() const {
  return name_ == "color-jitter" || (name_ == "noise" && numbers_[1] != 0);
}

void Transform::check_rows(const at::Tensor& rows) const {
  if (name_ == "dflip" && rows.dim() != 5)
    refuse("--augment dflip takes volumes, and a row has {}", shape_text(rows.sizes().slice(1)));
  const bool takes_volumes = name_.ends_with("flip") && rows.dim() == 5;
  const bool has_colours = rows.dim() == 4 && (rows.size(1) == 1 || rows.size(1) == 3);
  if (!rows.is_floating_point() || (name_ != "noise" && rows.dim() != 4 && !takes_volumes) ||
      (name_ == "color-jitter" && !has_colours)) {
    refuse(
        "--augment {} takes float images of [channels, height, width], and the input has {} rows "
        "of {}",
        name_, dtype_text(rows.scalar_type()), shape_text(rows.sizes().slice(1)));
  }
}

at::Tensor Transform::warp(const at::Tensor& images, const at::Tensor& draws, at::IntArrayRef size,
                           double direction) const {
  if (name_.ends_with("flip")) {
    const auto axis = -1 - static_cast<int64_t>(std::string_view("hvd").find(name_[0]));
    return at::where(per_image(draws < numbers_[0], images), images.flip(axis), images);
  }
  // The centre of each pixel, measured from that of the image, in pixels of an image of `size`.
  const auto centres = [&](int64_t axis) {
    const auto n = static_cast<double>(images.size(2 + axis));
    return (at::arange(images.size(2 + axis), draws.options()) + (0.5 - n / 2)) *
           (static_cast<double>(size[axis]) / n);
  };
  const at::Tensor y = centres(0).view({-1, 1});
  const at::Tensor x = centres(1).view({1, -1});
  const auto draw = [&](int64_t i) { return draws.select(1, i).view({-1, 1, 1}); };
  Tensors from;
  if (name_ == "rotate") {
    const at::Tensor angle = (2 * draw(0) - 1) * (direction * numbers_[0] * std::numbers::pi / 180);
    from = {x * angle.cos() - y * angle.sin(), x * angle.sin() + y * angle.cos()};
  } else {
    const auto shift = [&](int64_t i) {
      return ((draw(i) * (2 * numbers_[0] + 1)).floor() - numbers_[0]) * direction;
    };
    from = at::broadcast_tensors({x + shift(1), y + shift(0)});
  }
  const at::Tensor grid = at::stack({from[0] * 2 / size[1], from[1] * 2 / size[0]}, -1);
  constexpr int64_t kNearest = 1;
  return at::grid_sampler(images.to(at::kFloat), grid, kNearest, /*padding_mode=*/0, false)
      .to(images.scalar_type());
}

at::Tensor Transform::apply(const at::Tensor& images, const at::Tensor& draws) const {
  if (moves_pixels()) return warp(images, draws, images.sizes().slice(2), 1);
  if (name_ == "cutout") return cut_out(images, draws, std::lround(numbers_[1]));
  if (name_ == "color-jitter")
    return jitter(images.to(at::kFloat), draws, numbers_).to(images.scalar_type());
  const at::Tensor noisy = (images + draws * numbers_[0]).to(images.scalar_type());
  return needs_unit_range() ? noisy.clamp_(0, 1) : noisy;
}

at::Tensor Transform::undo(const at::Tensor& maps, const at::Tensor& draws,
                           at::IntArrayRef size) const {
  return warp(maps, draws, size, -1);
}

}  // namespace dropcast

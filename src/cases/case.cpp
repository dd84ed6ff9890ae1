#include "cases/case.h"

#include "cases/windows.h"
#include "support/errors.h"

namespace dropcast {
namespace {

at::Tensor with_three_axes(const at::Tensor& planes) {
  return planes.view(with_rows(planes.size(0), as_volume(planes.sizes().slice(1).vec())));
}

at::Tensor shape_labels(at::Tensor labels, const at::Tensor& image) {
  if (labels.dim() + 1 == image.dim()) labels = labels.unsqueeze(0);
  if (labels.dim() != image.dim() || labels.sizes().slice(1) != image.sizes().slice(1)) {
    refuse("its labels are on another grid: their shape is {}, and its own {}",
           shape_text(labels.sizes()), shape_text(image.sizes()));
  }
  return with_three_axes(labels);
}

/// With windows it must come before the padding, so the model's graph can't do it.
void normalise_case(const at::Tensor& image, const AugmentSettings& settings) {
  if (settings.means.empty()) return;
  if (settings.means.size() != 1 && std::ssize(settings.means) != image.size(0))
    refuse("--normalize gives {} means, and it has {} channels", settings.means.size(),
           image.size(0));
  const auto by_channel = [](const auto& numbers) {
    return at::tensor(numbers).to(at::kFloat).view({-1, 1, 1, 1});
  };
  image.sub_(by_channel(settings.means)).div_(by_channel(settings.deviations));
}

}  // namespace

Shape as_volume(Shape shape) {
  shape.resize(3, 1);
  return shape;
}

std::vector<std::string> name_cases(const Inputs& inputs, Range positions) {
  const at::Tensor ids = inputs.row_ids(positions);
  std::vector<std::string> names = inputs.row_names(ids);
  for (std::string& name : names) {
    if (!inputs.has_volume_files()) name = std::filesystem::path(name).replace_extension();
  }
  for (int64_t i = std::ssize(names); i < positions.size(); ++i)
    names.push_back(std::to_string(ids[i].item<int64_t>()));
  return names;
}

Case Case::read(const Inputs& inputs, int64_t position, const Settings& settings) {
  const auto row = inputs.row_ids({position, position + 1}).item<int64_t>();
  const std::string name = name_cases(inputs, {position, position + 1})[0];
  try {
    StoredCase stored = inputs.read_case(position);
    const int64_t n_axes = stored.image.dim() - 1;
    if (n_axes < 1 || n_axes > 3 || static_cast<double>(stored.image.numel()) > kMostVoxels) {
      refuse(
          "its shape is {}, and must be the channels and then up to three axes, with {:.0f} values "
          "at most",
          shape_text(stored.image.sizes()), kMostVoxels);
    }
    const at::Tensor labels =
        stored.labels.defined() ? shape_labels(stored.labels, stored.image) : at::Tensor();
    const Regrid grid(as_volume(stored.image.sizes().slice(1).vec()), stored.space,
                      settings.reading);
    const at::Tensor image =
        grid.to_model(grid.own_order(with_three_axes(std::exchange(stored.image, {}))));
    adjust_intensity(image, settings.reading);
    normalise_case(image, settings.augment);
    const uint64_t key = inputs.has_images() ? hash_of(name.data(), name.size(), 0) : row;
    const bool is_flat_file =
        stored.space && !stored.space->fields.empty() && stored.space->fields.at("dim")[0] == 2;
    return {row,
            name,
            static_cast<uint32_t>(key),
            is_flat_file ? 2 : n_axes,
            stored.space,
            grid,
            image,
            labels.defined() ? grid.own_order(labels) : labels};
  } catch (const InputError& error) {
    refuse("the case {}: {}", name, error.what());
  }
}

void Case::check_labels(const Pixels& pixels) {
  if (!labels.defined()) return;
  if (pixels.n_classes() > INT16_MAX) refuse("a case may have up to {} classes", INT16_MAX);
  const at::Tensor maps = at::empty(with_rows(pixels.n_maps(), grid.own_shape()), at::kShort);
  const int64_t length = ceil_div(kValuesAtOnce, labels.numel() / labels.size(1));
  const Tensors targets = maps.split(length, 1);
  for (size_t i = 0; const at::Tensor& slab : labels.split(length, 1)) {
    targets[i].copy_(pixels.check_labels(slab.flatten(1), row).view(targets[i].sizes()));
    ++i;
  }
  labels = maps;
}

Shape Case::window_for(const InputSpec& spec, const Shape& asked) const {
  int64_t n_taken = spec.row_axes ? std::ssize(*spec.row_axes) - 1 : n_axes;
  if (asked.size() > 1) n_taken = std::ssize(asked);
  if (n_taken > n_axes && !space) {
    refuse(
        "it has {} channels and {} axes, and {} takes {}. Does it lack an axis for its channels?",
        image.size(0), n_axes, asked.size() > 1 ? "--window" : "the model", n_taken);
  }
  Shape window = asked.empty() ? grid.model_shape() : asked;
  window.resize(std::clamp<int64_t>(n_taken, 1, 3), window[0]);
  if (fits(with_rows(image.size(0), window), spec)) return window;
  const Shape taken = spec.row_shape();
  const bool is_fixed = std::ranges::all_of(*spec.row_axes, &AxisSpec::is_fixed);
  refuse("{} has the shape {}, and the model takes {}{}", asked.empty() ? "it" : "a window",
         shape_text(with_rows(image.size(0), window)), shape_text(taken),
         is_fixed && taken.size() > 1 && taken[0] == image.size(0)
             ? fmt::format(". Give --window {}", fmt::join(taken.begin() + 1, taken.end(), ","))
             : "");
}

Batch Case::middle_window(const Shape& window, double overlap, at::ScalarType dtype) const {
  const Windows windows(grid.model_shape(), as_volume(window), overlap);
  const Range middle{windows.size() / 2, windows.size() / 2 + 1};
  return {{windows.cut(image, middle).view(with_rows(1, with_rows(-1, window))).to(dtype)},
          windows.row_ids(key, middle),
          {}};
}

Tensors first_rows_of(const Inputs& inputs, const Settings& settings, const InputSpec& spec,
                      int64_t n_most) {
  if (!inputs.are_cases()) return inputs.read({0, std::min(inputs.n_rows(), n_most)}).inputs;
  const Case first = Case::read(inputs, 0, settings);
  return first
      .middle_window(first.window_for(spec, settings.cases.window), settings.cases.overlap,
                     inputs.first_dtype())
      .inputs;
}

}  // namespace dropcast

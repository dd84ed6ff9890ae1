#include "cases/windows.h"

namespace dropcast {
namespace {

Shape place_windows(int64_t size, int64_t window, double overlap) {
  if (size <= window) return {-((window - size) / 2)};
  const auto stride =
      std::max<int64_t>(static_cast<int64_t>(static_cast<double>(window) * (1 - overlap)), 1);
  Shape starts;
  for (int64_t start = 0; start + window < size; start += stride) starts.push_back(start);
  starts.push_back(size - window);
  return starts;
}

at::Tensor gaussian_weights(const Shape& window) {
  constexpr double kSigmaShare = 0.125;
  constexpr double kLeastWeight = 1e-3;
  at::Tensor exponent = at::zeros({}, at::kFloat);
  for (const int64_t size : window) {
    const auto length = static_cast<double>(size);
    const at::Tensor distance =
        (at::arange(size, at::kFloat) - (length - 1) / 2) / (kSigmaShare * length);
    exponent = exponent.unsqueeze(-1) - distance.square() / 2;
  }
  return exponent.exp_().clamp_min_(kLeastWeight);
}

}  // namespace

Shape shape_of(const Box& box) { return {box[0].size(), box[1].size(), box[2].size()}; }

Box overlap_of(const Box& first, const Box& second) {
  return {first[0].overlap(second[0]), first[1].overlap(second[1]), first[2].overlap(second[2])};
}

at::Tensor view_box(const at::Tensor& tensor, const Box& whole, const Box& part) {
  at::Tensor view = tensor;
  for (int i = 0; i < 3; ++i)
    view = view.narrow(i - 3, part[i].begin - whole[i].begin, part[i].size());
  return view;
}

Windows::Windows(Shape shape, Shape window, double overlap)
    : shape_(std::move(shape)), window_(std::move(window)) {
  for (size_t i = 0; i < 3; ++i) starts_[i] = place_windows(shape_[i], window_[i], overlap);
}

std::array<size_t, 3> Windows::position(int64_t index) const {
  const size_t line = index / starts_[2].size();
  return {line / starts_[1].size(), line % starts_[1].size(), index % starts_[2].size()};
}

Box Windows::window(int64_t index) const {
  Box box;
  for (size_t i = 0; const size_t place : position(index)) {
    box[i] = {starts_[i][place], starts_[i][place] + window_[i]};
    ++i;
  }
  return box;
}

Box Windows::block(int64_t index) const {
  Box box;
  for (size_t i = 0; const size_t place : position(index)) {
    box[i] = {std::max<int64_t>(starts_[i][place], 0),
              place + 1 < starts_[i].size() ? starts_[i][place + 1] : shape_[i]};
    ++i;
  }
  return box;
}

Shape Windows::blocks_under(int64_t index) const {
  const Box box = window(index);
  Shape blocks = {0};
  for (size_t i = 0; const size_t first : position(index)) {
    Shape longer;
    for (const int64_t before : blocks) {
      for (size_t place = first; place < starts_[i].size() && starts_[i][place] < box[i].end;
           ++place)
        longer.push_back(static_cast<int64_t>(before * starts_[i].size() + place));
    }
    blocks = std::move(longer);
    ++i;
  }
  return blocks;
}

int64_t Windows::most_open_voxels() const {
  std::vector<bool> is_begun(size());
  int64_t n_open = 0;
  int64_t most = 0;
  for (int64_t index = 0; index < size(); ++index) {
    for (const int64_t under : blocks_under(index)) {
      if (!is_begun[under]) n_open += c10::multiply_integers(shape_of(block(under)));
      is_begun[under] = true;
    }
    most = std::max(most, n_open);
    n_open -= c10::multiply_integers(shape_of(block(index)));
  }
  return most;
}

at::Tensor Windows::cut(const at::Tensor& image, Range indices) const {
  at::Tensor windows =
      image.new_zeros(with_rows(indices.size(), with_rows(image.size(0), window_)));
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    const Box inside = overlap_of(window(index), whole());
    view_box(windows[index - indices.begin], window(index), inside)
        .copy_(view_box(image, whole(), inside));
  }
  return windows;
}

at::Tensor Windows::row_ids(uint32_t case_key, Range indices) const {
  // It is odd, so no two places of a case get the same number.
  constexpr uint32_t kSpread = 0x9E3779B9;
  Shape ids;
  for (int64_t index = indices.begin; index < indices.end; ++index) {
    const Box box = block(index);
    const int64_t place = (box[0].begin * shape_[1] + box[1].begin) * shape_[2] + box[2].begin;
    ids.push_back(case_key + static_cast<uint32_t>(place) * kSpread);
  }
  return at::tensor(ids);
}

Blender::Blender(const Windows& windows, bool is_gaussian, at::Device device) : windows_(windows) {
  if (windows.size() == 1) return;
  const Shape& shape = windows.window_shape();
  weights_ = (is_gaussian ? gaussian_weights(shape) : at::ones(shape)).to(device);
}

at::Tensor Blender::add(int64_t index, const at::Tensor& outputs) {
  const Box window = windows_.window(index);
  if (windows_.size() == 1) return view_box(outputs, window, windows_.block(0));
  for (const int64_t under : windows_.blocks_under(index)) {
    const Box block = windows_.block(under);
    Open& open = open_[under];
    if (!open.sums.defined()) {
      open.weights = outputs.new_zeros(shape_of(block));
      open.sums = outputs.new_zeros(
          with_rows(outputs.size(0), with_rows(outputs.size(1), shape_of(block))));
    }
    const Box common = overlap_of(window, block);
    const at::Tensor weights = view_box(weights_, window, common);
    view_box(open.sums, block, common).addcmul_(view_box(outputs, window, common), weights);
    view_box(open.weights, block, common).add_(weights);
  }
  const Open finished = std::move(open_.extract(index).mapped());
  return finished.sums.div_(finished.weights);
}

}  // namespace dropcast

// ATen has vector code for arithmetic on floats, and none for argmax or for flags.

#include "tasks/pixels.h"

namespace dropcast {

Pixels::Pixels(Classes classes) : classes_(std::move(classes)) {
  // A blend of log-probabilities no longer sums to 1.
  if (classes_.kind == OutputKind::kLogProbabilities && !classes_.is_binary)
    classes_.kind = OutputKind::kLogits;
}

Classes Pixels::classes(int64_t n_pixels) const {
  Classes flat = classes_;
  flat.unit_shape = is_multi_label() ? Shape{n_maps(), n_pixels} : Shape{n_pixels};
  return flat;
}

at::Tensor Pixels::probabilities(const at::Tensor& outputs) const {
  return classes(outputs.size(2)).to_stored(outputs.unsqueeze(0))[0];
}

at::Tensor Pixels::entropy(const at::Tensor& p) const {
  if (is_multi_label()) return entropy_terms(p).add_(entropy_terms(1 - p));
  return entropy_terms(p).sum(-2, true);
}

at::Tensor Pixels::prediction(const at::Tensor& p) const {
  if (is_multi_label()) return p.clone().gt_(0.5);
  const at::Tensor countdown = at::arange(n_classes(), 0, -1, p.options()).unsqueeze(1);
  return n_classes() - p.clone().eq_(p.amax(-2, true)).mul_(countdown).amax(-2, true);
}

at::Tensor Pixels::structures(const at::Tensor& prediction) const {
  if (is_multi_label()) return prediction;
  return (prediction - at::arange(1, n_classes(), prediction.options()).unsqueeze(1)).eq_(0);
}

at::Tensor Pixels::check_labels(const at::Tensor& labels, int64_t row) const {
  return classes(labels.size(1))
      .check_labels(labels.unsqueeze(0), at::tensor({row}))
      .view({n_maps(), -1});
}

}  // namespace dropcast

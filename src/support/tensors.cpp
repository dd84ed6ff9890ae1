#include "support/tensors.h"

#include "support/errors.h"

namespace dropcast {

std::string shape_text(at::IntArrayRef shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(size < 0 ? "any" : std::to_string(size));
  return fmt::format("[{}]", fmt::join(sizes, ", "));
}

std::string dtype_text(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

std::string message_of(const std::exception& error) {
  const auto* torch_error = dynamic_cast<const c10::Error*>(&error);
  return torch_error != nullptr ? torch_error->what_without_backtrace() : error.what();
}

Shape with_rows(int64_t n_rows, at::IntArrayRef shape) {
  Shape result{n_rows};
  result.insert(result.end(), shape.begin(), shape.end());
  return result;
}

at::Tensor take_rows(const at::Tensor& tensor, Range rows) {
  return tensor.defined() ? tensor.narrow(0, rows.begin, rows.size()) : tensor;
}

Tensors take_rows(const Tensors& tensors, Range rows) {
  Tensors result;
  for (const at::Tensor& tensor : tensors) result.push_back(take_rows(tensor, rows));
  return result;
}

at::Tensor pick_rows(const at::Tensor& tensor, const at::Tensor& positions) {
  // Unlike index_select, indexing keeps channels-last.
  return tensor.defined() ? tensor.index({positions}) : tensor;
}

Tensors pick_rows(const Tensors& tensors, const at::Tensor& positions) {
  return collect(tensors, [&](const at::Tensor& tensor) { return pick_rows(tensor, positions); });
}

Tensors join_rows(const std::vector<Tensors>& pieces) {
  if (pieces.size() == 1) return pieces[0];
  Tensors result;
  for (size_t i = 0; i < pieces.at(0).size(); ++i) {
    const Tensors parts = collect(pieces, [i](const Tensors& piece) { return piece[i]; });
    const at::Tensor& first = parts[0];
    if (!first.defined()) {
      result.emplace_back();
    } else if (first.dim() == 3 && !first.is_contiguous() && first.mT().is_contiguous()) {
      // ATen keeps the channels last in images and volumes, but not in signals.
      result.push_back(at::cat(collect(parts, [](const at::Tensor& x) { return x.mT(); })).mT());
    } else {
      result.push_back(at::cat(parts));
    }
  }
  return result;
}

at::Tensor pad_rows(const at::Tensor& tensor, int64_t n_rows) {
  if (!tensor.defined() || tensor.size(0) >= n_rows) return tensor;
  const at::Tensor last = tensor.narrow(0, tensor.size(0) - 1, 1);
  return at::cat({tensor, last.expand(with_rows(n_rows - tensor.size(0), last.sizes().slice(1)))});
}

Tensors pad_rows(const Tensors& tensors, int64_t n_rows) {
  Tensors result;
  for (const at::Tensor& tensor : tensors) result.push_back(pad_rows(tensor, n_rows));
  return result;
}

at::Tensor pad_last_axis(const at::Tensor& tensor, int64_t unit) {
  if (tensor.size(-1) % unit == 0) return tensor.contiguous();
  return at::constant_pad_nd(tensor, {0, round_up(tensor.size(-1), unit) - tensor.size(-1)})
      .contiguous();
}

Tensors clone(const Tensors& tensors) {
  return collect(
      tensors, [](const at::Tensor& tensor) { return tensor.defined() ? tensor.clone() : tensor; });
}

Tensors to_device(const Tensors& tensors, at::Device device) {
  return collect(tensors, [&](const at::Tensor& tensor) { return tensor.to(device); });
}

at::Tensor upload(const at::Tensor& host, at::Device device) {
  return host.device() == device ? host : host.pin_memory().to(device, /*non_blocking=*/true);
}

at::Tensor download(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  return at::empty(tensor.sizes(), at::dtype(tensor.scalar_type()).pinned_memory(true))
      .copy_(tensor, /*non_blocking=*/true);
}

bool is_only_reference(const at::Tensor& tensor) {
  return tensor.use_count() == 1 && tensor.storage().use_count() == 1 &&
         tensor.is_non_overlapping_and_dense();
}

double typical_size(const at::Tensor& tensor) {
  constexpr int64_t kMostSizes = 1 << 16;
  const at::Tensor all = tensor.abs().flatten();
  at::Tensor sizes = all.masked_select(all.isfinite() & (all > 0));
  if (sizes.numel() == 0) return 0;
  // An odd step is in time with no axis whose size is a power of 2.
  sizes = sizes.slice(0, 0, {}, sizes.numel() / kMostSizes | 1).cpu().to(at::kDouble);
  return std::get<0>(sizes.kthvalue(ceil_div(sizes.numel(), 4))).item<double>();
}

int64_t first_flagged_row(const at::Tensor& flags) {
  if (flags.numel() == 0) return -1;
  const at::Tensor rows = flags.reshape({flags.size(0), -1}).any(1).nonzero();
  return rows.numel() == 0 ? -1 : rows[0].item<int64_t>();
}

}  // namespace dropcast

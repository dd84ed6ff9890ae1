#pragma once

#include <ATen/ATen.h>

#include <exception>
#include <string>
#include <vector>

#include "support/collect.h"
#include "support/range.h"

namespace dropcast {

using Tensors = std::vector<at::Tensor>;
using Shape = std::vector<int64_t>;

/// "[3, 28, 28]". A negative size, which stands for a dynamic one, is written as "any".
std::string shape_text(at::IntArrayRef shape);

/// "float32", as NumPy and PyTorch name it.
std::string dtype_text(at::ScalarType dtype);

/// An exception's message, without the C++ stack trace that LibTorch appends.
std::string message_of(const std::exception& error);

/// `shape` behind a first axis of `n_rows`.
Shape with_rows(int64_t n_rows, at::IntArrayRef shape);

/// A view of `rows` along axis 0. Here and below, an undefined tensor stays undefined.
at::Tensor take_rows(const at::Tensor& tensor, Range rows);
Tensors take_rows(const Tensors& tensors, Range rows);

at::Tensor pick_rows(const at::Tensor& tensor, const at::Tensor& positions);
Tensors pick_rows(const Tensors& tensors, const at::Tensor& positions);

/// Concatenates each tensor of the pieces along axis 0.
Tensors join_rows(const std::vector<Tensors>& pieces);

/// Repeats the last row until there are `n_rows`.
at::Tensor pad_rows(const at::Tensor& tensor, int64_t n_rows);
Tensors pad_rows(const Tensors& tensors, int64_t n_rows);

/// A contiguous tensor whose last axis has zeros added, up to a multiple of `unit`.
at::Tensor pad_last_axis(const at::Tensor& tensor, int64_t unit);

Tensors clone(const Tensors& tensors);
Tensors to_device(const Tensors& tensors, at::Device device);
/// Unless it is there, queues a copy to `device` through pinned memory, and does not wait for it.
at::Tensor upload(const at::Tensor& host, at::Device device);
/// Copies to the host through pinned memory, and does not wait either: a `Fence` must.
at::Tensor download(const at::Tensor& tensor);

/// Whether nothing else can see the tensor's memory, so that an op may write its result there.
bool is_only_reference(const at::Tensor& tensor);

/// A size that a few huge values can't move: the lower quartile of the magnitudes that are finite
/// and not 0, or 0 if there are none. Of very many it takes an even selection.
double typical_size(const at::Tensor& tensor);

/// The first position along axis 0 at which `flags` has a true element, or -1.
int64_t first_flagged_row(const at::Tensor& flags);

}  // namespace dropcast

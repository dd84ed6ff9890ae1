#include "axes/trim.h"

namespace dropcast {

at::Tensor Trimming::lengths(const Tensors& rows) const {
  const at::Tensor marks = rows[marker].cpu();
  const at::Tensor ends = ((marks != padding) * at::arange(1, full_length + 1)).amax(1);
  // A row that is all padding has no length of its own.
  at::Tensor is_cut = ends > 0;
  if (needs_ones) is_cut &= marks.gather(1, (ends - 1).clamp_min(0).unsqueeze(1)).squeeze(1) == 1;
  return at::where(is_cut, ends.clamp_min(least_length), full_length);
}

Tensors Trimming::trim(Tensors rows, int64_t length) const {
  for (const size_t i : inputs) rows[i] = rows[i].narrow(1, 0, length).contiguous();
  return rows;
}

Tensors Trimming::restore(Tensors trimmed) const {
  for (const size_t i : outputs) {
    trimmed[i] =
        at::constant_pad_nd(trimmed[i].transpose(1, -1), {0, full_length - trimmed[i].size(1)})
            .transpose(1, -1);
  }
  return trimmed;
}

}  // namespace dropcast

#include "cases/sums.h"

#include <ATen/Parallel.h>

namespace dropcast {
namespace {

int64_t count_planes(const Pixels& pixels) { return pixels.n_probabilities() + pixels.n_maps(); }

int64_t byte_count(const at::Tensor& tensor) { return static_cast<int64_t>(tensor.nbytes()); }

}  // namespace

BlockSums BlockSums::for_box(const Box& box, const Pixels& pixels) {
  const int64_t n_voxels = c10::multiply_integers(shape_of(box));
  return {at::empty({count_planes(pixels), n_voxels}),
          at::empty({pixels.n_structures(), n_voxels}, at::kByte)};
}

BlockSums BlockSums::of(const at::Tensor& outputs, const Pixels& pixels, int64_t slab_axis,
                        const at::Tensor& volumes) {
  const at::Tensor flat = outputs.flatten(2);
  const int64_t n_samples = flat.size(0);
  const Range voxels{0, flat.size(2)};
  // A piece stays in a core's cache, and its counts are exact as floats.
  const int64_t length =
      round_up(ceil_div(flat.is_cpu() ? 1 << 15 : 1 << 24, n_samples * flat.size(1)), 256);
  const int64_t n_pieces = ceil_div(voxels.end, length);
  const at::Tensor values = flat.new_empty({count_planes(pixels), voxels.end});
  const at::Tensor flags = flat.new_empty({pixels.n_structures(), voxels.end}, at::kByte);
  const at::Tensor counts = flat.new_empty({n_pieces, n_samples, pixels.n_structures()});
  const auto summarise = [&](int64_t first, int64_t end) {
    const c10::InferenceMode inference;
    for (int64_t index = first; index < end; ++index) {
      const Range piece = voxels.piece(index, length);
      const auto own = [&](const at::Tensor& all) {
        return all.narrow(-1, piece.begin, piece.size());
      };
      const at::Tensor p = pixels.probabilities(own(flat));
      own(values).slice(0, 0, p.size(1)).copy_(p.sum(0));
      own(values).slice(0, p.size(1)).copy_(pixels.entropy(p).sum(0));
      const at::Tensor inside = pixels.structures(pixels.prediction(p));
      counts[index].copy_(inside.sum(2));
      const at::Tensor n_votes = inside.sum(0);
      own(flags).copy_(n_votes.clone()
                           .gt_(0)
                           .mul_(kSomeHaveIt)
                           .add_(n_votes.clone().lt_(n_samples), kSomeLackIt));
    }
  };
  // Other threads would not be on this one's GPU and stream.
  at::parallel_for(0, n_pieces, flat.is_cpu() ? 1 : n_pieces, summarise);
  volumes.add_(counts.sum(0, false, at::kDouble).cpu());
  const at::Tensor planes = values.unflatten(1, outputs.sizes().slice(2)).movedim(1 + slab_axis, 1);
  return {planes.contiguous().flatten(1).cpu(), flags.cpu()};
}

void BlockSums::merge(const BlockSums& other) {
  if (!values.defined()) {
    *this = other;
  } else if (other.values.defined()) {
    values += other.values;
    flags |= other.flags;
  }
}

SumFile::SumFile(const std::filesystem::path& path, Windows windows, Pixels pixels,
                 int64_t slab_axis)
    : file_(File::update(path)),
      windows_(std::move(windows)),
      pixels_(std::move(pixels)),
      slab_axis_(slab_axis),
      offsets_{0} {
  const int64_t voxel_bytes = 4 * count_planes(pixels_) + pixels_.n_structures();
  for (int64_t block = 0; block < windows_.size(); ++block)
    offsets_.push_back(offsets_.back() +
                       voxel_bytes * c10::multiply_integers(shape_of(windows_.block(block))));
}

SumFile::~SumFile() {
  std::error_code ignored;
  if (!stays_) std::filesystem::remove(file_.path(), ignored);
}

void SumFile::write(int64_t block, const BlockSums& sums) const {
  file_.write_at(offsets_[block], sums.values.const_data_ptr(), byte_count(sums.values));
  file_.write_at(offsets_[block] + byte_count(sums.values), sums.flags.const_data_ptr(),
                 byte_count(sums.flags));
}

BlockSums SumFile::read(int64_t block) const {
  BlockSums sums = BlockSums::for_box(windows_.block(block), pixels_);
  file_.read_at(offsets_[block], sums.values.data_ptr(), byte_count(sums.values));
  file_.read_at(offsets_[block] + byte_count(sums.values), sums.flags.data_ptr(),
                byte_count(sums.flags));
  return sums;
}

at::Tensor SumFile::read_slab(Range planes, Range depths) const {
  Box slab = windows_.block(windows_.size() - 1);
  for (Range& range : slab) range.begin = 0;
  slab[slab_axis_] = depths;
  const auto stored_like = [&](const Box& box) {
    Shape shape = shape_of(box);
    shape.erase(shape.begin() + slab_axis_);
    return at::empty(with_rows(planes.size(), with_rows(box[slab_axis_].size(), shape)));
  };
  at::Tensor all = stored_like(slab).movedim(1, 1 + slab_axis_);
  for (int64_t index = 0; index < windows_.size(); ++index) {
    const Box block = windows_.block(index);
    const Box part = overlap_of(block, slab);
    if (part[slab_axis_].empty()) continue;
    const at::Tensor values = stored_like(part);
    const int64_t slice_bytes = 4 * values.size(2) * values.size(3);
    for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
      const int64_t slice =
          plane * block[slab_axis_].size() + part[slab_axis_].begin - block[slab_axis_].begin;
      file_.read_at(offsets_[index] + slice * slice_bytes,
                    values.data_ptr<float>() + (plane - planes.begin) * values.stride(0),
                    slice_bytes * values.size(1));
    }
    view_box(all, slab, part).copy_(values.movedim(1, 1 + slab_axis_));
  }
  return all;
}

at::Tensor SumFile::sample_overlap() const {
  std::vector<double> n_all(pixels_.n_structures());
  std::vector<double> n_any(n_all.size());
  for (int64_t block = 0; block < windows_.size(); ++block) {
    const int64_t n_voxels = c10::multiply_integers(shape_of(windows_.block(block)));
    const int64_t n_bytes = n_voxels * pixels_.n_structures();
    const std::string flags = file_.text_at(offsets_[block + 1] - n_bytes, n_bytes);
    for (size_t i = 0; i < n_all.size(); ++i) {
      const std::string_view own = std::string_view(flags).substr(i * n_voxels, n_voxels);
      n_all[i] += static_cast<double>(std::ranges::count(own, BlockSums::kSomeHaveIt));
      n_any[i] += static_cast<double>(n_voxels - std::ranges::count(own, BlockSums::kSomeLackIt));
    }
  }
  return at::tensor(n_all) / at::tensor(n_any);
}

}  // namespace dropcast

#pragma once

#include "cases/windows.h"
#include "tasks/pixels.h"

namespace dropcast {

/// What some samples say of one block's voxels.
struct BlockSums {
  static constexpr int kSomeHaveIt = 1;
  static constexpr int kSomeLackIt = 2;

  /// float32 [planes, voxels]: the sums of the probabilities, and then of the entropies. The axis
  /// of the slabs comes first among the voxels'.
  at::Tensor values;
  at::Tensor flags;  ///< uint8 [structures, voxels], in any one order.

  /// On the host, for blended outputs [samples, outputs, x, y, z]. It adds each sample's voxels in
  /// each structure to `volumes`, which is float64 [samples, structures].
  static BlockSums of(const at::Tensor& outputs, const Pixels& pixels, int64_t slab_axis,
                      const at::Tensor& volumes);
  /// Unfilled.
  static BlockSums for_box(const Box& box, const Pixels& pixels);

  /// Either may be empty.
  void merge(const BlockSums& other);
};

/// The sums of a whole case, which may not fit in memory. The file goes with this object, unless
/// it is to stay for a checkpoint.
class SumFile {
 public:
  /// Keeps what the file holds.
  SumFile(const std::filesystem::path& path, Windows windows, Pixels pixels, int64_t slab_axis);
  SumFile(const SumFile&) = delete;
  SumFile& operator=(const SumFile&) = delete;
  ~SumFile();

  const File& file() const { return file_; }
  int64_t n_bytes() const { return offsets_.back(); }
  void set_staying(bool stays) { stays_ = stays; }

  void write(int64_t block, const BlockSums& sums) const;
  BlockSums read(int64_t block) const;
  /// [planes, x, y, z] of the values, in a range along the axis of the slabs.
  at::Tensor read_slab(Range planes, Range depths) const;
  /// float64 [structures]: the voxels that all samples have, over those that any has.
  at::Tensor sample_overlap() const;

 private:
  File file_;
  Windows windows_;
  Pixels pixels_;
  int64_t slab_axis_;
  Shape offsets_;  ///< Of each block, and of the end.
  std::atomic<bool> stays_ = false;
};

}  // namespace dropcast

#pragma once

#include <string>
#include <vector>

#include "data/inputs.h"

namespace dropcast {

/// The arrays of the calibration and out-of-distribution sets have these before their names.
inline const std::string kCalibrationPrefix = "calibration_";
inline const std::string kOodPrefix = "ood_";

/// Where one set lies among all the positions of a job.
struct SetSpan {
  std::string prefix;
  Range positions;
  bool has_labels = false;
};

/// Hashes of a job's files.
struct Digests {
  std::string named;
  std::string but_for_images;  ///< The same, with only the names of images.
  std::string linked;          ///< Of the files that they link to.
};

/// All the rows of a job, end to end: the main set, then the calibration and OOD sets if given.
class Dataset {
 public:
  Dataset(const Settings& settings, const ModelFile& model);

  const Inputs& main() const { return sets_.front(); }
  const std::vector<SetSpan>& spans() const { return spans_; }
  int64_t n_rows() const { return spans_.back().positions.end; }

  /// Reads every label once, so that a bad one is refused before any sampling. From then on,
  /// batches have labels if any set has: zeros for the rows of a set without.
  void check_labels(LabelCheck check);
  /// From then on, a row whose first input is not from 0 to 1 is refused, naming `needer`.
  void require_unit_range(std::string needer) { range_needer_ = std::move(needer); }
  /// Thread-safe. `targets` are as for `Inputs::read`.
  Batch read(Range positions, const Tensors& targets = {}) const;
  Digests digests() const;
  /// Of the images at the first `n_positions`. `digests` must have come first.
  std::string images_digest(int64_t n_positions) const;
  bool has_images() const { return std::ranges::any_of(sets_, &Inputs::has_images); }

 private:
  at::Tensor read_labels(const Inputs& set, const at::Tensor& row_ids) const;

  std::vector<Inputs> sets_;
  std::vector<SetSpan> spans_;
  LabelCheck check_;
  std::string range_needer_;
  at::Tensor blank_label_;
};

}  // namespace dropcast

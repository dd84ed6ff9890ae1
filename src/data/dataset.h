#pragma once

#include <string>
#include <vector>

#include "data/inputs.h"

namespace dropcast {

/// The arrays of the other sets have these before their names.
inline const std::string kCalibrationPrefix = "calibration_";
inline const std::string kOodPrefix = "ood_";
inline const std::string kTargetPrefix = "target_";

/// One set of a job's rows.
struct SetInfo {
  std::string prefix;
  int64_t n_rows = 0;  ///< It may be `kOpenEnded`.
  bool has_labels = false;

  bool is_main() const { return prefix.empty(); }
  bool is_open_ended() const { return n_rows == kOpenEnded; }
};

/// The rows of each set that lie among `positions`, which count all sets end to end.
std::vector<Range> rows_among(const std::vector<SetInfo>& sets, Range positions);
/// Of all sets, or `kOpenEnded`.
int64_t count_rows(const std::vector<SetInfo>& sets);

/// Hashes of a job's files.
struct Digests {
  std::string named;
  std::string but_for_images;  ///< The same, with only the names of images.
  std::string linked;          ///< Of the files that they link to.
};

/// All the rows of a job: the main set, then the calibration, OOD and target sets if given.
class Dataset {
 public:
  Dataset(const Settings& settings, const ModelInputs& model, const Sources& held);

  const Inputs& main() const { return sets_.front(); }
  const std::vector<SetInfo>& sets() const { return infos_; }

  /// Reads every label once, so that a bad one is refused before any sampling; a stream's are
  /// checked as they come. From then on, batches have labels if any set has: zeros for a set
  /// without.
  void check_labels(LabelCheck check);
  /// Refuses labels from fewer folders than that, since a missing one would shift those after it.
  void check_class_folders(int64_t n_classes) const;
  /// From then on, a row whose first input is not from 0 to 1 is refused, naming `needer`.
  void require_unit_range(std::string needer) { range_needer_ = std::move(needer); }
  /// Thread-safe, and as `Inputs::read`.
  Batch read(size_t set, Range positions, const Tensors& targets = {}) const;
  Digests digests() const;
  /// Of the images and streams at the first `n_positions`. `digests` must have come first, and
  /// those rows of a stream must have been read.
  std::string rows_digest(int64_t n_positions) const;
  /// Reads those rows of the streams, for that.
  void replay(int64_t n_positions) const;
  bool has_images() const { return std::ranges::any_of(sets_, &Inputs::has_images); }
  bool has_stream() const { return std::ranges::any_of(sets_, &Inputs::has_stream); }

 private:
  at::Tensor read_labels(const Inputs& set, const at::Tensor& row_ids) const;

  std::vector<Inputs> sets_;
  std::vector<SetInfo> infos_;
  LabelCheck check_;
  std::string range_needer_;
  at::Tensor blank_label_;
};

}  // namespace dropcast

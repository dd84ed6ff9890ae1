#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace at {
class Tensor;
}  // namespace at

namespace dropcast {

/// A rate for the sites or modules whose names match a shell pattern.
struct NamedRate {
  std::string pattern;
  double rate = 0;
};

/// Which sites draw, and at what rates. By default, all of them, as in training.
struct SiteSettings {
  bool no_dropout = false;
  std::vector<std::string> only;  ///< Patterns. Empty for all sites.
  std::vector<std::string> skip;
  bool only_last = false;
  std::vector<NamedRate> rates;
  std::optional<double> attention_rate;
  std::vector<NamedRate> added;  ///< Dropout on the input of these modules.
  bool same_masks_for_all_rows = false;
};

struct NamedPath {
  std::string name;  ///< May be empty for a model with one input.
  std::filesystem::path path;
  std::shared_ptr<const at::Tensor> tensor;  ///< If set, it stands in for the file.
};

/// One set of rows.
struct DataSettings {
  std::vector<NamedPath> inputs;
  std::filesystem::path labels;
  std::filesystem::path rows;
  std::shared_ptr<const at::Tensor> label_tensor;  ///< If set, it stands in for the file.
  std::filesystem::path targets;
  std::filesystem::path texts;

  bool has_labels() const { return label_tensor || !labels.empty(); }
};

/// How files become rows.
struct ReadSettings {
  std::optional<double> input_scale;  ///< The first input is divided by it.
  std::string header = "auto";
  std::string id_column;
  std::vector<int64_t> resize;  ///< The shorter side, or height and width.
  std::vector<int64_t> crop;
  std::string interpolation = "bilinear";
  std::string decimal = "auto";  ///< A table's decimal sign: "auto", "point" or "comma".
  std::string orientation;       ///< Of volumes, such as "RAS".
  std::vector<double> spacing;
  std::vector<double> clip;
  /// By each row's own mean and deviation: "case", "case-nonzero" or "case-joint".
  std::string own_normalisation;
};

/// For a segmentation of rows that each have their own size, and their own folder of results.
struct CaseSettings {
  bool are_cases = false;  ///< A window implies it, as does a segmentation of NIfTI files.
  std::vector<int64_t> window;
  double overlap = 0.25;
  std::string blend = "gaussian";
};

/// What is done to the first input on the device: random transforms, then normalisation.
struct AugmentSettings {
  std::vector<std::string> transforms;
  std::vector<double> means;
  std::vector<double> deviations;
  bool saves_inputs = false;
};

/// What the model's output means, and what to work out from it.
struct TaskSettings {
  std::string name = "raw";
  std::string output_kind = "auto";
  bool multi_label = false;
  int64_t ignore_index = -100;
  int64_t top_k = 5;
  std::optional<double> noise_precision;
  double coverage = 0.9;
  std::filesystem::path class_names;
  int64_t most_uncertain = 0;
  std::string rank_by;
  std::filesystem::path questions;
  std::vector<std::string> class_name_list;  ///< In place of the file.
  int64_t joint_draws = 10000;
  bool fits_noise = false;
  /// One for all targets, or one for each. Empty if the model's outputs are in real units.
  std::vector<double> target_means;
  std::vector<double> target_deviations;
  std::string padding = "auto";
};

/// The options of `dropcast run`, which its --help describes. A count of 0 means automatic.
struct Settings {
  std::filesystem::path model;
  DataSettings data;
  DataSettings calibration;
  DataSettings ood;
  ReadSettings reading;
  AugmentSettings augment;
  std::string output;  ///< Several have commas between them.

  std::filesystem::path out;
  bool overwrite = false;
  bool resume = false;
  bool save_samples = false;
  double checkpoint_every_s = 60;

  TaskSettings task;
  int64_t samples = 30;
  uint64_t seed = 0;
  SiteSettings sites;
  std::string sampler = "independent";
  int64_t block_size = 32;
  std::optional<double> tolerance;
  std::string precision = "auto";

  std::string device = "auto";
  std::vector<int> devices;
  std::string split = "auto";
  std::string transport = "auto";
  int64_t batch_size = 0;
  int threads = 0;
  std::optional<int> workers;
  double timeout_s = 60;
  bool quiet = false;
  bool no_rewrites = false;
  bool no_audit = false;
  std::vector<std::string> keep;  ///< The results to write. Empty for all.
  DataSettings target;
  std::vector<std::filesystem::path> more_models;  ///< An ensemble's members after `model`.
  std::string title;
  CaseSettings cases;
};

}  // namespace dropcast

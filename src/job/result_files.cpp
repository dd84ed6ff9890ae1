#include "job/result_files.h"

#include "job/finish.h"
#include "job/sample_files.h"
#include "options/option.h"
#include "results/pictures.h"
#include "support/errors.h"
#include "tasks/scoring.h"

namespace dropcast {
namespace {

/// What `make_arrays` gives for one row. No task refuses a NaN.
Arrays example_arrays(const CompiledModel& model, const Feed& feed) {
  const Features& features = model.example_features;
  const at::Device device = model.cluster.device();
  const auto options = at::device(device).dtype(at::kDouble);
  Moments moments{1, at::full({1, 1, 1}, NAN, options).expand({1, features.values.size(2), 2})};
  if (features.log_density.defined()) moments.log_sum = at::zeros({1}, options);
  const Batch row =
      feed.examples.map([&](const at::Tensor& rows) { return take_rows(rows, {0, 1}).to(device); });
  const bool is_scored = source_for(model, feed, 0, {}).is_scored;
  Estimates estimates{std::vector(model.grid.n_members, Estimate::of(moments)), {}};
  if (is_scored && model.has_plain_pass()) estimates.plain = estimates.sampled;
  return make_arrays(model, model.members[0].own_view(row), 0, estimates, is_scored);
}

bool is_for_other_metrics(const std::string& array) {
  return array.starts_with(kPlainPrefix) || array.starts_with("member_");
}

double row_bytes(const Array& array, const Parts& parts) {
  const auto n_bytes = static_cast<double>(array.rows.nbytes());
  if (!parts.divides_rows() || !is_by_token(array.name)) return n_bytes;
  return n_bytes * static_cast<double>(parts.n_tokens) / static_cast<double>(parts.length);
}

/// Of a line of predictions.csv, without any names.
double line_bytes(const Columns& columns) {
  double n_bytes = 18;  // The row and its standard error.
  for (const Column& column : columns) {
    const bool is_long = column.values.scalar_type() == at::kDouble && column.direction == 0;
    n_bytes += is_long ? 19 : column.values.is_floating_point() ? 10 : 3;
  }
  return n_bytes;
}

/// As many as are quick to store and to score, if that is enough to say something.
int64_t count_traced(const CompiledModel& model, int64_t n_rows) {
  constexpr int64_t kMostValues = 1 << 20;
  constexpr int64_t kLeastRows = 50;
  const Settings& settings = model.settings;
  if (settings.samples < 2 || settings.tolerance || settings.task.name == "qa" ||
      !settings.augment.transforms.empty() || model.parts().divides_rows())
    return 0;
  const int64_t n_most = std::min<int64_t>(
      kMostValues / count_saved(model.task()) / settings.samples / model.grid.n_members, 2048);
  return n_most < std::min(n_rows, kLeastRows) ? 0 : std::min(n_most, n_rows);
}

}  // namespace

RowSource source_for(const CompiledModel& model, const Feed& feed, size_t set, Range rows) {
  const Settings& settings = model.settings;
  const SetInfo& info = feed.sets[set];
  const bool has_own_samples =
      settings.save_samples || settings.augment.saves_inputs || compares_samples(settings);
  const bool is_scored = info.is_main() && info.has_labels && !model.task().scored_arrays().empty();
  return {feed,
          set,
          rows,
          is_scored,
          info.is_main() ? has_own_samples : info.prefix == kTargetPrefix,
          is_scored ? count_traced(model, info.n_rows) : 0};
}

bool is_of_set(const std::string& array, const SetInfo& set) {
  if (is_for_other_metrics(array)) return set.is_main();
  return set.has_labels || !(array.starts_with("label") || array == "log_likelihood");
}

bool is_by_token(const std::string& array) {
  return array != "standard_error" && array != "rows" && array != "labels" &&
         !array.starts_with(kColumnPrefix);
}

Columns columns_from(const Task& task, const Arrays& arrays, const SetInfo& set) {
  ArrayStore held;
  for (const auto& [name, rows] : arrays) {
    if (is_of_set(name, set)) held.hold(name, rows);
  }
  return task.columns({held, ""}, {0, arrays[0].rows.size(0)});
}

ResultFiles::ResultFiles(const CompiledModel& model, const Feed& feed, int64_t n_done)
    : settings_(model.settings), is_open_ended_(count_rows(feed.sets) == kOpenEnded) {
  const Arrays example = example_arrays(model, feed);
  columns_ = columns_from(model.part_task(), example, feed.sets[0]);
  const std::vector<Range> done = rows_among(feed.sets, {0, n_done});
  // Without a length, the sizes are those of one row.
  const auto counted = [&](int64_t n_rows) {
    return is_open_ended_ ? 1 : static_cast<double>(n_rows);
  };
  for (size_t i = 0; i < feed.sets.size(); ++i) {
    const double n_left = counted(feed.sets[i].n_rows - done[i].end);
    add_set(model, example, feed.sets[i], n_left);
    if (source_for(model, feed, i, {}).keeps_samples) add_samples(model, feed.sets[i], n_left);
  }
  passing_.insert(kTracedSamples + ".npy");
  add_last_files(model, example, counted(feed.sets[0].n_rows));
  check_keep(settings_, choices_);
  for (Column& column : columns_) column.values = at::Tensor();
  if (settings_.keep.empty()) columns_.clear();
}

bool ResultFiles::is_named(const std::string& name) {
  choices_.push_back(name);
  return keeps_result(settings_, name);
}

void ResultFiles::add(const std::string& name, double n_bytes, bool is_asked_for, bool is_needed) {
  if (is_asked_for || is_needed) written_.insert(name);
  if (is_asked_for) {
    names_.emplace_back(name + ".npy");
    kept_bytes_ += n_bytes;
  } else if (is_needed) {
    passing_.insert(name + ".npy");
    passing_bytes_ += n_bytes;
  }
}

void ResultFiles::add_set(const CompiledModel& model, const Arrays& example, const SetInfo& set,
                          double n_left) {
  const std::vector<std::string> read = model.task().arrays_read(
      set.has_labels || (settings_.calibration.has_labels() && set.is_main()));
  for (const Array& array : example) {
    if (!is_of_set(array.name, set)) continue;
    const bool is_needed = !is_by_token(array.name) || array.name == "n_samples" ||
                           is_for_other_metrics(array.name) ||
                           std::ranges::count(read, array.name) > 0;
    add(set.prefix + array.name, n_left * row_bytes(array, model.parts()),
        is_named(set.prefix + array.name), is_needed);
  }
  if (settings_.keep.empty() || !(set.is_main() || set.prefix == kOodPrefix)) return;
  for (const Column& column : columns_) {
    add(set.prefix + kColumnPrefix + column.name,
        n_left * static_cast<double>(column.values.element_size()), false, true);
  }
}

void ResultFiles::add_samples(const CompiledModel& model, const SetInfo& set, double n_left) {
  const auto n_bytes = static_cast<double>(model.grid.n_members * model.grid.n_samples) *
                       static_cast<double>(model.example_features.values.element_size());
  for (const auto& [name, shape] : sample_arrays(model.task(), set)) {
    const bool is_asked_for = settings_.save_samples || name == "augmented";
    if (is_asked_for) is_named(name);
    add(name, n_left * n_bytes * static_cast<double>(c10::multiply_integers(shape)), is_asked_for,
        true);
  }
}

void ResultFiles::add_last_files(const CompiledModel& model, const Arrays& example, double n_rows) {
  for (const std::string& name : model.task().calibrated_arrays()) {
    if (settings_.calibration.has_labels())
      add(name, n_rows * row_bytes(example[0], model.parts()), is_named(name), true);
  }
  if (!settings_.target.inputs.empty()) {
    is_named("epig");
    add("epig", n_rows * 4, true, true);
  }
  std::vector<std::string> others = model.task().other_files();
  if (is_named("predictions")) {
    others.emplace_back("predictions.csv");
    kept_bytes_ += n_rows * line_bytes(columns_);
  } else {
    passing_.insert("predictions.csv");
  }
  if (!settings_.data.texts.empty() && !model.task().word_table().empty())
    others.push_back(model.task().word_table());
  if (settings_.task.most_uncertain > 0) others.emplace_back("most_uncertain.csv");
  names_.insert(names_.end(), others.begin(), others.end());
  names_.insert(names_.end(), {"summary.json", "report.html", kThumbnails + ".npy"});
}

std::string ResultFiles::size_text() const {
  std::string text =
      "writing about " + bytes_text(kept_bytes_) + (is_open_ended_ ? " for each row" : "");
  if (passing_bytes_ == 0) return text;
  return fmt::format("{}, and {} more until the metrics are done", text,
                     bytes_text(passing_bytes_));
}

void ResultFiles::check_room() const {
  check_disk(settings_, kept_bytes_ + passing_bytes_, size_text());
}

void check_keep(const Settings& settings, const std::vector<std::string>& choices) {
  for (const std::string& name : settings.keep) {
    if (std::ranges::count(choices, name) > 0) continue;
    refuse("--keep names {:?}, which this job does not write. It has: {}", name,
           fmt::join(choices, ", "));
  }
}

std::string bytes_text(double n_bytes) {
  static constexpr std::array kUnits = {"bytes", "kB", "MB", "GB", "TB", "PB"};
  size_t unit = 0;
  for (; n_bytes >= 999.5 && unit + 1 < kUnits.size(); ++unit) n_bytes /= 1000;
  return fmt::format("{:.3g} {}", n_bytes, kUnits.at(unit));
}

void check_disk(const Settings& settings, double n_bytes, const std::string& doing) {
  std::error_code unknown;
  const auto disk = std::filesystem::space(settings.out, unknown);
  // Some network file systems give no size.
  if (unknown || disk.capacity == 0 || n_bytes <= static_cast<double>(disk.available)) return;
  refuse(
      "the job would be {}, and the disk of {} has {} free. Choose another --out, or fewer results "
      "with --keep{}",
      doing, settings.out.string(), bytes_text(static_cast<double>(disk.available)),
      settings.save_samples ? " and without saving the samples" : "");
}

}  // namespace dropcast

#include "job/result_files.h"

#include "job/recorder.h"
#include "results/pictures.h"
#include "support/errors.h"

namespace dropcast {
namespace {

std::string bytes_text(double n_bytes) {
  static constexpr std::array kUnits = {"bytes", "kB", "MB", "GB", "TB", "PB"};
  size_t unit = 0;
  for (; n_bytes >= 999.5 && unit + 1 < kUnits.size(); ++unit) n_bytes /= 1000;
  return fmt::format("{:.3g} {}", n_bytes, kUnits.at(unit));
}

/// What `finish_rows` gives for one row. No task refuses a NaN.
Arrays example_arrays(const Setup& setup) {
  const Features& features = setup.example_features;
  const auto options = at::device(setup.device).dtype(at::kDouble);
  Moments moments{1, at::full({1, 1, 1}, NAN, options).expand({1, features.values.size(2), 2})};
  if (features.log_density.defined()) moments.log_sum = at::zeros({1}, options);
  const Batch row = setup.examples.map(
      [&](const at::Tensor& rows) { return take_rows(rows, {0, 1}).to(setup.device); });
  const Estimate estimate = Estimate::of(moments);
  return make_arrays(setup, row, estimate, setup.scores_plain_pass() ? estimate : Estimate());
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

}  // namespace

bool is_of_set(const std::string& array, const SetSpan& span) {
  if (array.starts_with(kPlainPrefix)) return span.has_labels && span.prefix.empty();
  return span.has_labels || !(array.starts_with("label") || array == "log_likelihood");
}

bool is_by_token(const std::string& array) {
  return array != "standard_error" && array != "rows" && array != "labels" &&
         !array.starts_with(kColumnPrefix);
}

Columns columns_from(const Task& task, const Arrays& arrays, const SetSpan& span) {
  ArrayStore held;
  for (const auto& [name, rows] : arrays) {
    if (is_of_set(name, span)) held.hold(name, rows);
  }
  return task.columns({held, ""}, {0, arrays[0].rows.size(0)});
}

ResultFiles::ResultFiles(const Setup& setup) : setup_(setup) {
  const Arrays example = example_arrays(setup);
  columns_ = columns_from(setup.part_task(), example, setup.dataset->spans()[0]);
  add_sets(example);
  add_last_files(example);
  for (const std::string& name : setup.settings.keep) {
    if (std::ranges::count(choices_, name) > 0) continue;
    refuse("--keep names {:?}, which this job does not write. It has: {}", name,
           fmt::join(choices_, ", "));
  }
  for (Column& column : columns_) column.values = at::Tensor();
  if (setup.settings.keep.empty()) columns_.clear();
}

bool ResultFiles::is_named(const std::string& name) {
  choices_.push_back(name);
  return setup_.settings.keep.empty() || std::ranges::count(setup_.settings.keep, name) > 0;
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

void ResultFiles::add_sets(const Arrays& example) {
  const bool calibrates = setup_.settings.calibration.has_labels();
  for (const SetSpan& span : setup_.dataset->spans()) {
    const auto n_left =
        static_cast<double>(std::max<int64_t>(span.positions.overlap(setup_.rows).size(), 0));
    const std::vector<std::string> read =
        setup_.task->arrays_read(span.has_labels || (calibrates && span.prefix.empty()));
    for (const Array& array : example) {
      if (!is_of_set(array.name, span)) continue;
      const bool is_needed = !is_by_token(array.name) || array.name == "n_samples" ||
                             array.name.starts_with(kPlainPrefix) ||
                             std::ranges::count(read, array.name) > 0;
      add(span.prefix + array.name, n_left * row_bytes(array, setup_.plan.parts),
          is_named(span.prefix + array.name), is_needed);
    }
    if (setup_.settings.keep.empty() || span.prefix == kCalibrationPrefix) continue;
    for (const Column& column : columns_) {
      add(span.prefix + kColumnPrefix + column.name,
          n_left * static_cast<double>(column.values.element_size()), false, true);
    }
  }
}

void ResultFiles::add_last_files(const Arrays& example) {
  const Settings& settings = setup_.settings;
  const Range main = setup_.dataset->spans()[0].positions;
  const auto n_rows = static_cast<double>(main.size());
  for (const auto& [name, shape] : setup_.task->samples()) {
    if (!setup_.saves_samples()) break;
    is_named(name);
    add(name,
        static_cast<double>(std::max<int64_t>(main.overlap(setup_.rows).size(), 0)) *
            static_cast<double>(settings.samples) *
            static_cast<double>(c10::multiply_integers(shape)) *
            static_cast<double>(setup_.example_features.values.element_size()),
        true, true);
  }
  for (const std::string& name : setup_.task->calibrated_arrays()) {
    if (settings.calibration.has_labels())
      add(name, n_rows * row_bytes(example[0], setup_.plan.parts), is_named(name), true);
  }
  std::vector<std::string> others = setup_.task->other_files();
  if (is_named("predictions")) {
    others.emplace_back("predictions.csv");
    kept_bytes_ += n_rows * line_bytes(columns_);
  } else {
    passing_.insert("predictions.csv");
  }
  if (settings.task.most_uncertain > 0) others.emplace_back("most_uncertain.csv");
  names_.insert(names_.end(), others.begin(), others.end());
  names_.insert(names_.end(), {"summary.json", "report.html", kThumbnails + ".npy"});
}

std::string ResultFiles::size_text() const {
  std::string text = "writing about " + bytes_text(kept_bytes_);
  if (passing_bytes_ == 0) return text;
  return fmt::format("{}, and {} more until the metrics are done", text,
                     bytes_text(passing_bytes_));
}

void ResultFiles::check_room() const {
  std::error_code unknown;
  const auto disk = std::filesystem::space(setup_.settings.out, unknown);
  // Some network file systems give no size.
  if (unknown || disk.capacity == 0 ||
      kept_bytes_ + passing_bytes_ <= static_cast<double>(disk.available))
    return;
  refuse(
      "the job would be {}, and the disk of {} has {} free. Choose another --out, or fewer results "
      "with --keep{}",
      size_text(), setup_.settings.out.string(), bytes_text(static_cast<double>(disk.available)),
      setup_.saves_samples() ? " and without saving the samples" : "");
}

}  // namespace dropcast

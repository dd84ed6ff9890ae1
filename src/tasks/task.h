#pragma once

#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "data/array_store.h"
#include "data/inputs.h"
#include "dropcast/settings.h"
#include "plan/analysis.h"
#include "sampler/estimate.h"
#include "sampler/sampler.h"

namespace dropcast {

using Json = nlohmann::ordered_json;

/// Before its log is taken, a probability is raised to this, the smallest normal float.
constexpr float kLeastProbability = std::numeric_limits<float>::min();

/// -p log p.
inline at::Tensor entropy_terms(const at::Tensor& p) {
  return p.clamp_min(kLeastProbability).log_().mul_(p).neg_();
}

/// Of a large row, this many are taken in float64 at once.
constexpr int64_t kValuesAtOnce = 1 << 20;

/// The report shows this many of the least certain rows.
constexpr int64_t kReportedRows = 24;

/// One array of the results, for some rows.
struct Array {
  std::string name;
  at::Tensor rows;
};
using Arrays = std::vector<Array>;

/// One value for each of some rows, for predictions.csv.
struct Column {
  std::string name;
  at::Tensor values;
  /// For a score of uncertainty: 1 if larger means less certain, -1 if smaller does. Else 0.
  int direction = 0;
  bool holds_classes = false;
};
using Columns = std::vector<Column>;

/// The stored arrays of one set of rows.
struct SetArrays {
  ArrayStore& store;
  std::string prefix;
  /// Without values: the columns that are stored, where the arrays that they come from may not be.
  Columns stored_columns;

  bool has(const std::string& name) const { return store.has(prefix + name); }
  const Source& operator[](const std::string& name) const { return store[prefix + name]; }
  at::Tensor read(const std::string& name, Range rows) const { return (*this)[name].read(rows); }
  SetArrays with_prefix(const std::string& other) const { return {store, other, stored_columns}; }
  int64_t n_rows() const { return (*this)["rows"].n_rows(); }
  /// float64 [rows]: the mean over each of those rows' values, bar its padding.
  at::Tensor row_means(const at::Tensor& values, Range rows) const;
  /// Visits all rows in ranges whose columns take bounded memory.
  void for_each_chunk(const std::function<void(Range)>& visit) const {
    dropcast::for_each_chunk((*this)[stored_columns.empty() && has("mean") ? "mean" : "rows"],
                             visit);
  }
};

/// A stored column has this before its name.
inline const std::string kColumnPrefix = "column.";

/// The arrays of the pass without dropout have this before their names.
inline const std::string kPlainPrefix = "plain_";

/// Those of an ensemble's member have this.
inline std::string member_prefix(size_t member) { return "member_" + std::to_string(member) + "_"; }

/// What a kind of prediction makes of a model's outputs. Immutable and thread-safe.
class Task : public Measure {
 public:
  /// Refuses a main set of this size, if the task knows better.
  virtual void check_rows(int64_t /*n_rows*/) const {}
  /// As a `LabelCheck`.
  virtual at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const = 0;

  /// Of a likelihood's vocabulary.
  virtual int64_t n_words() const { return 0; }
  /// Refuses some rows of a likelihood's targets.
  virtual void check_targets(const at::Tensor& /*targets*/, int64_t /*first_row*/) const {}

  /// The name and row shape of each array that `--save-samples` writes. They are the first
  /// features.
  virtual std::vector<std::pair<std::string, Shape>> samples() const = 0;
  /// How many of the features, the first, a row's standard error is taken over.
  virtual int64_t n_judged() const { return n_of_first_output(); }
  virtual int64_t n_of_first_output() const { return c10::multiply_integers(samples()[0].second); }
  /// Whether those are probabilities, so that a sample can't be further than 1 from their mean.
  virtual bool judges_probabilities() const { return false; }
  /// Whether a sample of a row is one distribution over classes.
  virtual bool has_one_label() const { return false; }
  /// Whether it makes no use of the outputs at padded positions.
  virtual bool ignores_padding() const { return false; }
  /// [features]: their mean where there is no evidence at all. For tasks on pixels.
  virtual at::Tensor ignorance() const { return {}; }
  /// The arrays to store for the batch.
  virtual Arrays finish(const Estimate& estimate, const Batch& batch) const = 0;
  /// Those of them that `score` needs, which are all that is stored of the plain pass.
  virtual std::vector<std::string> scored_arrays() const { return {}; }

  /// Those of them that `conclude` reads, and if the set `is_scored` or calibrated, `score` too.
  virtual std::vector<std::string> arrays_read(bool /*is_scored*/) const { return {}; }
  /// What `conclude` stores if there is a calibration set. None is larger than the mean.
  virtual std::vector<std::string> calibrated_arrays() const { return {}; }
  /// The files that it always writes.
  virtual std::vector<std::string> other_files() const { return {}; }

  virtual Columns columns(const SetArrays& set, Range rows) const = 0;
  /// For a table of words: its file, and columns of [rows, tokens].
  virtual std::string word_table() const { return {}; }
  virtual Columns token_columns(const SetArrays& /*set*/, Range /*rows*/) const { return {}; }
  /// The columns that score uncertainty. The first ranks rows by default.
  virtual std::vector<std::string> scores() const = 0;
  /// "metrics", and "curves" for the report.
  virtual Json score(const SetArrays& /*set*/, const Source& /*labels*/) const {
    return Json::object();
  }
  /// The same from some of the samples, [samples, rows, saved values], or null if it can't.
  virtual Json score_samples(const at::Tensor& /*samples*/, const at::Tensor& /*labels*/) const {
    return {};
  }
  /// [rows]: how wrong each labelled row is, or NaN for one without a label. It is undefined
  /// if that has no meaning.
  virtual at::Tensor row_errors(const SetArrays& /*set*/, Range /*rows*/) const { return {}; }
  /// Whether a part of the rows can be scored on its own.
  virtual bool has_independent_rows() const { return true; }
  /// Adds to the summary what else the task knows, and stores what calibration gives.
  virtual void conclude(const SetArrays& main, Json& summary) const = 0;
};

/// Refuses a model whose outputs don't suit the task.
std::unique_ptr<Task> make_task(const Settings& settings, const Analysis& model);
std::vector<std::string> task_names();

/// Whether rows are scored by how their samples vary together with other rows'.
bool compares_samples(const Settings& settings);

/// The values in all of `Task::samples`, for one sample of one row.
int64_t count_saved(const Task& task);

/// The one output of the model, as floats.
const ModelOutput& only_output(const Analysis& model, const std::string& task);

/// `labels` as [rows, *shape], which they may differ from by axes of size 1 alone.
at::Tensor reshape_labels(const at::Tensor& labels, const Shape& shape);

/// The same as float64. Refuses any that is not finite.
at::Tensor finite_labels(const at::Tensor& labels, const Shape& shape, const at::Tensor& row_ids);

/// float32, unless the values need more.
at::ScalarType result_dtype(at::ScalarType dtype);

}  // namespace dropcast

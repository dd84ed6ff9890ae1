#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "data/source.h"
#include "dropcast/settings.h"
#include "model/model.h"

namespace dropcast {

struct Batch {
  Tensors inputs;
  at::Tensor row_ids;  ///< int64: each row's index in the input files.
  at::Tensor labels;   ///< Undefined if there are none.

  at::Tensor targets;  ///< For a likelihood: int64 [rows, tokens].
  at::Tensor padding;  ///< bool [rows, tokens], once a model that has some has seen the batch.

  /// The others, then the inputs.
  Tensors tensors() const;
  static Batch of(const Tensors& tensors);
  /// Applies `change` to each tensor that is defined.
  Batch map(const std::function<at::Tensor(const at::Tensor&)>& change) const;
};

/// Checks the labels of some rows and gives them their shape and dtype. Takes the row ids too.
using LabelCheck = std::function<at::Tensor(const at::Tensor&, const at::Tensor&)>;

/// What a model takes.
struct ModelInputs {
  std::vector<InputSpec> specs;
  at::ScalarType float_type = at::kFloat;  ///< As in `ModelFile`.

  static ModelInputs of(const ModelFile& file) { return {file.inputs(), file.float_type()}; }
};

/// One row at its own size, before any preparation.
struct StoredCase {
  at::Tensor image;  ///< float32 [channels, ...]
  std::optional<VoxelSpace> space;
  at::Tensor labels;
};

/// The user's files, matched with a model's inputs. A position counts the rows that the job takes,
/// which with `--rows` are not all of them.
class Inputs {
 public:
  /// Refuses files that don't fit the model.
  Inputs(const DataSettings& files, const Settings& settings, const ModelInputs& model,
         const Sources& held = {});

  int64_t n_rows() const { return rows_.defined() ? rows_.numel() : n_file_rows(); }
  int64_t n_file_rows() const { return columns_.front().source->n_rows(); }
  at::Tensor row_ids(Range positions) const;
  /// On the CPU, in the model's dtypes, without labels. Refuses a NaN, naming its row. Thread-safe.
  /// If there are `targets`, one for each input, the rows go there. At the end of an open-ended
  /// set it gives fewer rows.
  Batch read(Range positions, const Tensors& targets = {}) const;
  /// The same for any rows, given their ids.
  Batch gather(const at::Tensor& ids, const Tensors& targets = {}) const;
  /// In place of those two, for cases. It takes only the first input.
  StoredCase read_case(int64_t position) const;
  const Source* targets() const { return targets_.get(); }
  bool has_volume_files() const {
    return columns_[0].source->is_images() && columns_[0].source->space(0);
  }
  bool are_cases() const { return are_cases_; }
  at::ScalarType first_dtype() const { return columns_[0].dtype; }
  /// Null if there are none.
  const Source* labels() const { return labels_.get(); }
  /// What the user calls the rows with these ids. Empty if they have no names.
  std::vector<std::string> row_names(const at::Tensor& ids) const;
  /// As the labels have them.
  std::vector<std::string> class_names() const {
    return labels_ ? labels_->class_names() : std::vector<std::string>();
  }
  /// Whether reading is work for the CPU, as for images and text.
  bool needs_decoding() const {
    return columns_[0].source->is_images() || columns_[0].source->is_flat();
  }
  bool is_sequential() const { return columns_[0].source->is_sequential(); }
  /// For each of `Batch::inputs`, its place among the model's inputs.
  Shape places() const;
  /// Two hashes of all the files and of the choice of rows. The second has only the names of
  /// images.
  std::pair<std::string, std::string> digests() const;
  /// Of the first rows' images and streams, as `Source::rows_digest`.
  uint64_t rows_digest(int64_t n_rows) const;
  bool has_images() const { return std::ranges::any_of(sources(), &Source::is_images); }
  bool has_stream() const { return std::ranges::any_of(sources(), &Source::is_stream); }
  bool can_go_back() const { return std::ranges::all_of(sources(), &Source::can_go_back); }
  /// A hash of the files that those link to.
  std::string linked_digest() const;
  /// Refuses if one of the files has been written to since it was opened.
  void check_unchanged() const;
  bool has_table() const;

 private:
  struct Column {
    int64_t place;
    std::filesystem::path path;
    std::shared_ptr<const Source> source;
    at::ScalarType dtype;
    Shape row_shape;
    double divisor;
  };

  void add_column(int64_t place, const NamedPath& input, std::shared_ptr<const Source> source,
                  const ReadSettings& settings, const ModelInputs& model);
  void open_labels(const DataSettings& files, const Settings& settings, const Sources& held);
  void check_preparation() const;
  void check_label_grids() const;
  bool adjusts_intensity() const {
    return !reading_.clip.empty() || !reading_.own_normalisation.empty();
  }
  std::vector<const Source*> sources() const;

  ReadSettings reading_;
  bool are_cases_;
  std::vector<Column> columns_;
  std::shared_ptr<const Source> labels_;
  std::shared_ptr<const Source> targets_;
  at::Tensor rows_;
  std::string rows_digest_;
};

/// Whether the settings ask for cases, or for a segmentation of NIfTI files.
bool takes_cases(const Settings& settings);

/// Those given as a list, or in a file with one on each line.
std::vector<std::string> read_class_names(const TaskSettings& settings);

/// Whether the model's input takes rows of that shape.
bool fits(at::IntArrayRef row_shape, const InputSpec& spec);

}  // namespace dropcast

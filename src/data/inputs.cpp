#include "data/inputs.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>

#include "data/formats.h"
#include "data/regrid.h"
#include "data/row_list.h"
#include "support/errors.h"
#include "support/file.h"

namespace dropcast {
namespace {

/// For each of the model's inputs, its file, or null for an optional one that has none.
std::vector<const NamedPath*> match_files(const std::vector<NamedPath>& paths,
                                          const std::vector<InputSpec>& specs) {
  const auto names = fmt::to_string(fmt::join(collect(specs, &InputSpec::name), ", "));
  std::vector<const NamedPath*> matched(specs.size());
  for (const NamedPath& path : paths) {
    if (path.name.empty() && paths.size() > 1) {
      refuse("with several inputs, give each as --input NAME=PATH. The model takes: {}", names);
    }
    const size_t place =
        path.name.empty() ? 0
                          : std::ranges::find(specs, path.name, &InputSpec::name) - specs.begin();
    if (place == specs.size()) refuse("the model has no input {}. It takes: {}", path.name, names);
    if (matched[place] != nullptr) refuse("the input {} is given twice", path.name);
    matched[place] = &path;
  }
  for (size_t place = 0; place < specs.size(); ++place) {
    if (matched[place] == nullptr && !specs[place].is_optional) {
      refuse("the model's input {0} has no file. Give --input {0}=PATH. The model takes: {1}",
             specs[place].name, names);
    }
  }
  return matched;
}

void check_shape(const Shape& shape, const Source& source, const std::string& path,
                 const InputSpec& spec) {
  const Shape row_shape(shape.begin() + 1, shape.end());
  if (!spec.row_axes || fits(row_shape, spec)) return;
  Shape channels_first = row_shape;
  if (!channels_first.empty()) std::ranges::rotate(channels_first, channels_first.end() - 1);
  std::string hint;
  if (source.is_images() && source.space(0)) {
    hint = ". --spacing changes the size of volumes, and --task segmentation takes a --window";
  } else if (source.is_images()) {
    hint = ". --resize and --crop change the size of images";
  } else if (source.is_flat() && !source.files().empty()) {
    hint = fmt::format(
        ". Pick its columns with {0}:A,B or {0}:A..C. Those given as --labels {0}:NAME or "
        "--id-column are left out",
        Location::of(path).path.string());
  } else if (fits(channels_first, spec)) {
    hint = ". The file has its channels last: move them to axis 1";
  } else if (fits(shape, spec)) {
    hint = ". The file looks like one row, or lacks an axis of size 1";
  }
  for (size_t i = 0; i < spec.row_axes->size(); ++i) {
    const AxisSpec& axis = (*spec.row_axes)[i];
    if (axis.is_fixed() || (axis.least == 0 && axis.most == AxisSpec().most)) continue;
    hint += fmt::format(". Axis {} takes sizes from {}{}", i + 1, axis.least,
                        axis.most == AxisSpec().most ? "" : fmt::format(" to {}", axis.most));
  }
  refuse("{} has rows of shape {}, but the model's input {:?} takes {}{}", path,
         shape_text(row_shape), spec.name, shape_text(spec.row_shape()), hint);
}

at::ScalarType choose_dtype(const Source& source, const std::string& path, const InputSpec& spec,
                            at::ScalarType float_type) {
  const at::ScalarType held = source.dtype();
  const at::ScalarType whole = held == at::kBool || held == at::kByte ? held : at::kLong;
  const at::ScalarType wanted = spec.dtype.value_or(at::isFloatingType(held) ? float_type : whole);
  if (held == at::kByte && at::isFloatingType(wanted)) {
    refuse(
        "{} holds uint8 values and the model takes {}. Give --input-scale 255 if it was trained on "
        "values from 0 to 1, or --input-scale 1 if on the values as they are",
        path, dtype_text(wanted));
  }
  return wanted;
}

std::unique_ptr<Source> open_input(const NamedPath& input, const InputSpec& spec,
                                   const DataSettings& files, const ReadSettings& settings) {
  if (input.tensor) return wrap_tensor(*input.tensor);
  ReadRequest request{"input", settings, spec.name};
  const Location labels = Location::of(files.labels);
  std::error_code missing;
  if (std::filesystem::equivalent(labels.path, Location::of(input.path).path, missing))
    request.taken_columns = labels.key;
  if (spec.row_shape().size() >= 3) request.n_channels = std::max<int64_t>(spec.row_shape()[0], 0);
  return open_source(input.path, request);
}

/// Refuses values that are not numbers, or that the model's dtype can't hold.
at::Tensor convert(const at::Tensor& values, at::ScalarType dtype, const at::Tensor& row_ids,
                   const std::filesystem::path& path) {
  at::Tensor converted = values.to(dtype);
  const bool is_float = at::isFloatingType(dtype);
  if (is_float ? std::isfinite(converted.sum(at::kFloat).item<double>())
               : dtype == values.scalar_type()) {
    return converted;
  }
  const at::Tensor wide = values.to(at::kDouble);
  const int64_t bad =
      first_flagged_row(is_float ? ~converted.isfinite() : converted.to(at::kDouble) != wide);
  if (bad < 0) return converted;
  std::string fault =
      fmt::format("a value that {}, which the model takes, can't hold", dtype_text(dtype));
  if (wide[bad].isinf().any().item<bool>()) fault = "an infinite value";
  if (wide[bad].isnan().any().item<bool>()) fault = "a NaN";
  refuse("row {} of {} has {}", row_ids[bad].item<int64_t>(), path.string(), fault);
}

}  // namespace

Tensors Batch::tensors() const {
  Tensors all{row_ids, labels, targets, padding};
  all.insert(all.end(), inputs.begin(), inputs.end());
  return all;
}

Batch Batch::of(const Tensors& tensors) {
  return {{tensors.begin() + 4, tensors.end()}, tensors[0], tensors[1], tensors[2], tensors[3]};
}

Batch Batch::map(const std::function<at::Tensor(const at::Tensor&)>& change) const {
  return of(collect(tensors(), [&](const at::Tensor& tensor) {
    return tensor.defined() ? change(tensor) : tensor;
  }));
}

bool fits(at::IntArrayRef row_shape, const InputSpec& spec) {
  return !spec.row_axes ||
         std::ranges::equal(row_shape, *spec.row_axes, [](int64_t size, const AxisSpec& axis) {
           return size >= axis.least && size <= axis.most;
         });
}

Inputs::Inputs(const DataSettings& files, const Settings& settings, const ModelInputs& model,
               const Sources& held)
    : reading_(settings.reading), are_cases_(settings.cases.are_cases) {
  const std::vector<const NamedPath*> matched = match_files(files.inputs, model.specs);
  for (int64_t place = 0; place < std::ssize(matched); ++place) {
    const NamedPath* input = matched[place];
    if (input == nullptr) continue;
    add_column(place, *input,
               held.contains(input->path)
                   ? held.at(input->path)
                   : open_input(*input, model.specs[place], files, settings.reading),
               settings.reading, model);
  }
  if ((!settings.reading.resize.empty() || !settings.reading.crop.empty()) && !has_images())
    refuse("--resize and --crop are for image files, and the input is an array");
  check_preparation();
  const bool is_open_ended = n_file_rows() == kOpenEnded && has_stream();
  if (n_file_rows() > std::numeric_limits<uint32_t>::max() && !is_open_ended)
    refuse("the input has {} rows; the limit is 4,294,967,295", n_file_rows());
  open_labels(files, settings, held);
  if (!files.targets.empty()) {
    targets_ = held.contains(files.targets)
                   ? held.at(files.targets)
                   : open_source(files.targets, {"targets", settings.reading, "targets"});
    if (targets_->n_rows() != n_file_rows())
      refuse("the targets have {} rows, but the input has {}", targets_->n_rows(), n_file_rows());
  }
  if (files.rows.empty()) return;
  if (!can_go_back())
    refuse("--rows needs data that can be indexed, and these are an iterable of batches");
  rows_ = read_row_list(files.rows, n_file_rows(), held);
  rows_digest_ = held.contains(files.rows) ? held.at(files.rows)->digest()
                                           : File::read(files.rows, "rows").digest();
  for (const Source* source : sources()) source->expect(rows_);
}

void Inputs::add_column(int64_t place, const NamedPath& input, std::shared_ptr<const Source> source,
                        const ReadSettings& settings, const ModelInputs& model) {
  const InputSpec& spec = model.specs[place];
  const std::string path = input.path.string();
  Shape row_shape = source->row_shape().vec();
  if (source->is_flat() && spec.row_axes &&
      std::ranges::all_of(*spec.row_axes, &AxisSpec::is_fixed) &&
      c10::multiply_integers(spec.row_shape()) == row_shape[0]) {
    row_shape = spec.row_shape();
  }
  if (!are_cases_) check_shape(with_rows(source->n_rows(), row_shape), *source, path, spec);
  if (!columns_.empty() && source->n_rows() != n_file_rows()) {
    refuse("{} has {} rows and {} has {}", columns_[0].path.string(), n_file_rows(), path,
           source->n_rows());
  }
  // Image files scale themselves, as torchvision's ToTensor does.
  const bool is_scaled = settings.input_scale && columns_.empty() && !source->is_images();
  const auto dtype = is_scaled ? spec.dtype.value_or(model.float_type)
                               : choose_dtype(*source, path, spec, model.float_type);
  if (is_scaled && !at::isFloatingType(dtype))
    refuse("--input-scale is given, but the model takes {}", dtype_text(dtype));
  columns_.push_back({place, path, std::move(source), dtype, row_shape,
                      is_scaled ? settings.input_scale.value_or(1) : 1});
}

void Inputs::check_preparation() const {
  const Column& first = columns_[0];
  if ((!reading_.orientation.empty() || !reading_.spacing.empty()) && !are_cases_ &&
      !has_volume_files())
    refuse("--orientation and --spacing need volumes that have an affine, as NIfTI files do");
  if ((adjusts_intensity() || are_cases_) && !at::isFloatingType(first.dtype)) {
    refuse("--clip, --normalize and windows are for floats, and the model takes {}",
           dtype_text(first.dtype));
  }
  if (are_cases_ && n_file_rows() == kOpenEnded)
    refuse("cases must have an index. Give a Dataset or a list, and not an iterable");
}

void Inputs::check_label_grids() const {
  const Source& images = *columns_[0].source;
  for (int64_t row = 0; images.is_images() && labels_->is_images() && row < n_file_rows(); ++row) {
    const std::optional<VoxelSpace> own = images.space(row);
    const std::optional<VoxelSpace> theirs = labels_->space(row);
    if (!own || !theirs) return;
    check_same_grid(*own, *theirs, "its image",
                    "the label " + labels_->row_names({row, row + 1})[0]);
  }
}

void Inputs::open_labels(const DataSettings& files, const Settings& settings, const Sources& held) {
  if (files.label_tensor) {
    labels_ = wrap_tensor(*files.label_tensor);
  } else if (held.contains(files.labels)) {
    labels_ = held.at(files.labels);
  } else if (!files.labels.empty()) {
    const Source& first = *columns_[0].source;
    const bool are_masks = settings.task.name == "segmentation";
    labels_ = open_source(
        files.labels,
        {"labels", settings.reading, "labels", "", read_class_names(settings.task), 1, are_masks,
         are_masks && first.is_images() ? first.row_names({0, first.n_rows()})
                                        : std::vector<std::string>()});
  }
  if (!labels_) return;
  if (labels_->n_rows() == n_file_rows()) return check_label_grids();
  if (n_file_rows() == kOpenEnded)
    refuse("the labels of an iterable of batches must be in its batches, or an array");
  refuse("the labels {} have {} rows, but the input has {}", files.labels.string(),
         labels_->n_rows(), n_file_rows());
}

at::Tensor Inputs::row_ids(Range positions) const {
  return rows_.defined() ? take_rows(rows_, positions).clone()
                         : at::arange(positions.begin, positions.end, at::kLong);
}

Batch Inputs::read(Range positions, const Tensors& targets) const {
  return gather(row_ids(positions), targets);
}

Batch Inputs::gather(const at::Tensor& ids, const Tensors& targets) const {
  Batch batch{{}, ids, {}};
  const std::vector<Range> runs = targets.empty() ? std::vector<Range>() : runs_of(ids);
  for (const Column& column : columns_) {
    const at::Tensor target = targets.empty() ? at::Tensor() : targets[batch.inputs.size()];
    const bool is_direct =
        runs.size() == 1 && column.divisor == 1 && column.dtype == column.source->dtype();
    if (is_direct) column.source->read_into(runs[0], target);
    at::Tensor values = is_direct ? target : column.source->gather(ids);
    values = values.view(with_rows(values.size(0), column.row_shape));
    batch.row_ids = take_rows(ids, {0, values.size(0)});
    if (column.divisor != 1)
      values = values.to(at::promote_types(column.dtype, at::kFloat)) / column.divisor;
    values = convert(values, column.dtype, batch.row_ids, column.path);
    if (batch.inputs.empty() && adjusts_intensity()) {
      for (const at::Tensor& row : values.unbind()) adjust_intensity(row, reading_);
    }
    batch.inputs.push_back(target.defined() && !is_direct ? target.copy_(values) : values);
  }
  if (targets_) batch.targets = convert(targets_->gather(ids), at::kLong, ids, "the targets");
  return batch;
}

StoredCase Inputs::read_case(int64_t position) const {
  const Column& column = columns_[0];
  const at::Tensor id = row_ids({position, position + 1});
  const auto row = id.item<int64_t>();
  at::Tensor image = column.source->read_case(row);
  if (column.divisor != 1) image = image.to(at::kFloat) / column.divisor;
  StoredCase stored{convert(image.unsqueeze(0), at::kFloat, id, column.path)[0],
                    column.source->space(row), labels_ ? labels_->read_case(row) : at::Tensor()};
  check_unchanged();
  return stored;
}

std::vector<std::string> Inputs::row_names(const at::Tensor& ids) const {
  std::vector<std::string> names;
  for (const Range run : runs_of(ids))
    std::ranges::move(columns_[0].source->row_names(run), std::back_inserter(names));
  check_unchanged();
  return names;
}

bool takes_cases(const Settings& settings) {
  return settings.cases.are_cases || !settings.cases.window.empty() ||
         (settings.task.name == "segmentation" && !settings.data.inputs.empty() &&
          holds_volumes(settings.data.inputs[0].path));
}

std::vector<std::string> read_class_names(const TaskSettings& settings) {
  if (settings.class_names.empty()) return settings.class_name_list;
  std::vector<std::string> lines;
  boost::split(lines, File::read(settings.class_names, "class names").text(),
               boost::is_any_of("\r\n"));
  for (std::string& line : lines) boost::trim(line);
  std::erase(lines, "");
  return lines;
}

Shape Inputs::places() const { return collect(columns_, &Column::place); }

std::vector<const Source*> Inputs::sources() const {
  auto all =
      collect(columns_, [](const Column& column) -> const Source* { return column.source.get(); });
  if (labels_) all.push_back(labels_.get());
  if (targets_) all.push_back(targets_.get());
  return all;
}

bool Inputs::has_table() const {
  return std::ranges::any_of(columns_,
                             [](const Column& column) { return column.source->is_flat(); });
}

void Inputs::check_unchanged() const {
  for (const Source* source : sources()) {
    for (const FilePtr& file : source->files()) file->check_unchanged();
  }
}

std::string Inputs::linked_digest() const {
  std::string text;
  for (const Source* source : sources()) {
    const std::vector<FilePtr> files = source->files();
    for (size_t i = 1; i < files.size(); ++i) text = digest_of(text.append(files[i]->digest()));
  }
  return text;
}

std::pair<std::string, std::string> Inputs::digests() const {
  std::string whole = rows_digest_;
  std::string but_for_images = whole;
  const auto add = [&](const std::string& role, const Source& source) {
    const std::string digest = source.digest();
    whole += fmt::format(" {}:{}", role, digest);
    but_for_images +=
        fmt::format(" {}:{}", role, source.is_images() ? source.names_digest() : digest);
  };
  if (labels_) add("labels", *labels_);
  if (targets_) add("targets", *targets_);
  for (const Column& column : columns_) add(std::to_string(column.place), *column.source);
  return {whole, but_for_images};
}

uint64_t Inputs::rows_digest(int64_t n_rows) const {
  uint64_t sum = 0;
  if (!has_images() && !has_stream()) return sum;
  const at::Tensor ids = row_ids({0, n_rows});
  for (const Source* source : sources()) sum = 3 * sum + source->rows_digest(ids);
  return sum;
}

}  // namespace dropcast

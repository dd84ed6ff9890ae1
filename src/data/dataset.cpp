#include "data/dataset.h"

#include "data/array_store.h"
#include "support/errors.h"

namespace dropcast {
namespace {

void check_unit_range(const Batch& batch, const std::string& needer) {
  const int64_t bad = first_flagged_row((batch.inputs[0] - 0.5).abs() > 0.501);
  if (bad < 0) return;
  refuse(
      "{} clamps to values from 0 to 1, and row {} has others. Give the images as they were "
      "before normalising, with --normalize; for noise, give noise:SIGMA,0",
      needer, batch.row_ids[bad].item<int64_t>());
}

}  // namespace

std::vector<Range> rows_among(const std::vector<SetInfo>& sets, Range positions) {
  std::vector<Range> rows;
  for (const SetInfo& set : sets) {
    rows.push_back({std::clamp<int64_t>(positions.begin, 0, set.n_rows),
                    std::clamp<int64_t>(positions.end, 0, set.n_rows)});
    positions = positions.from(set.n_rows);
  }
  return rows;
}

int64_t count_rows(const std::vector<SetInfo>& sets) {
  int64_t n_rows = 0;
  for (const SetInfo& set : sets) n_rows += set.n_rows;
  return std::ranges::any_of(sets, &SetInfo::is_open_ended) ? kOpenEnded : n_rows;
}

Dataset::Dataset(const Settings& settings, const ModelInputs& model, const Sources& held) {
  const auto add = [&](const std::string& prefix, const DataSettings& files) {
    if (files.inputs.empty()) return;
    const Inputs& set = sets_.emplace_back(files, settings, model, held);
    infos_.push_back({prefix, set.n_rows(), set.labels() != nullptr});
    const auto same_layout = [](const at::Tensor& a, const at::Tensor& b) {
      return a.sizes() == b.sizes() && a.dtype() == b.dtype();
    };
    if (sets_.size() > 1 &&
        !std::ranges::equal(set.read({0, 1}).inputs, main().read({0, 1}).inputs, same_layout)) {
      refuse("the rows of {} differ in shape or dtype from those of --input",
             files.inputs[0].path.string());
    }
  };
  add("", settings.data);
  add(kCalibrationPrefix, settings.calibration);
  add(kOodPrefix, settings.ood);
  add(kTargetPrefix, settings.target);
  if (!settings.reading.id_column.empty() && std::ranges::none_of(sets_, &Inputs::has_table))
    refuse("--id-column is for a table, and no input is one");
}

void Dataset::check_labels(LabelCheck check) {
  check_ = std::move(check);
  for (const Inputs& set : sets_) {
    if (set.labels() == nullptr) continue;
    const auto check_rows = [&](Range rows) {
      rows = rows.overlap({0, set.n_rows()});
      if (!rows.empty()) blank_label_ = at::zeros_like(read_labels(set, set.row_ids(rows))[0]);
    };
    if (set.labels()->is_stream()) {
      check_rows({0, 1});
    } else {
      for_each_chunk(*set.labels(), check_rows);
    }
  }
}

void Dataset::check_class_folders(int64_t n_classes) const {
  for (const Inputs& set : sets_) {
    const std::vector<std::string> folders = set.class_names();
    if (folders.empty() || std::ssize(folders) >= n_classes) continue;
    refuse(
        "the labels come from {} class folders ({}), and the model has {} classes. Add an empty "
        "folder for each that is missing, or give --class-names that include the folders' names",
        folders.size(), some_names(folders), n_classes);
  }
}

at::Tensor Dataset::read_labels(const Inputs& set, const at::Tensor& row_ids) const {
  if (set.labels() != nullptr && row_ids.numel() > 0)
    return check_(set.labels()->gather(row_ids), row_ids).contiguous();
  return blank_label_.expand(with_rows(row_ids.numel(), blank_label_.sizes())).contiguous();
}

Batch Dataset::read(size_t set, Range positions, const Tensors& targets) const {
  Batch batch = sets_[set].read(positions, targets);
  if (!range_needer_.empty()) check_unit_range(batch, range_needer_);
  if (blank_label_.defined()) batch.labels = read_labels(sets_[set], batch.row_ids);
  sets_[set].check_unchanged();
  return batch;
}

Digests Dataset::digests() const {
  Digests all;
  for (size_t i = 0; i < sets_.size(); ++i) {
    const auto [whole, but_for_images] = sets_[i].digests();
    all.named += infos_[i].prefix + whole + ";";
    all.but_for_images += infos_[i].prefix + but_for_images + ";";
    all.linked += sets_[i].linked_digest();
    sets_[i].check_unchanged();
  }
  return all;
}

std::string Dataset::rows_digest(int64_t n_positions) const {
  const std::vector<Range> done = rows_among(infos_, {0, n_positions});
  std::string text;
  for (size_t i = 0; i < sets_.size(); ++i) {
    if (!done[i].empty()) text += fmt::format("{:x};", sets_[i].rows_digest(done[i].end));
  }
  return text;
}

void Dataset::replay(int64_t n_positions) const {
  constexpr int64_t kRowsAtOnce = 32;
  const std::vector<Range> done = rows_among(infos_, {0, n_positions});
  if (main().are_cases()) {
    for (int64_t position = 0; position < n_positions; ++position) main().read_case(position);
    return;
  }
  for (size_t i = 0; i < sets_.size(); ++i) {
    for (int64_t piece = 0; sets_[i].has_stream() && piece * kRowsAtOnce < done[i].end; ++piece)
      read(i, done[i].piece(piece, kRowsAtOnce));
  }
}

}  // namespace dropcast

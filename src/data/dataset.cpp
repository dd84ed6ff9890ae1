#include "data/dataset.h"

#include "data/array_store.h"
#include "support/errors.h"

namespace dropcast {

Dataset::Dataset(const Settings& settings, const ModelFile& model) {
  const auto add = [&](const std::string& prefix, const DataSettings& files) {
    if (files.inputs.empty()) return;
    const Inputs& set = sets_.emplace_back(files, settings, model);
    const int64_t begin = spans_.empty() ? 0 : n_rows();
    spans_.push_back({prefix, {begin, begin + set.n_rows()}, set.labels() != nullptr});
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
  if (!settings.reading.id_column.empty() && std::ranges::none_of(sets_, &Inputs::has_table))
    refuse("--id-column is for a table, and no input is one");
}

void Dataset::check_labels(LabelCheck check) {
  check_ = std::move(check);
  for (const Inputs& set : sets_) {
    if (set.labels() == nullptr) continue;
    for_each_chunk(*set.labels(), [&](Range chunk) {
      chunk = chunk.overlap({0, set.n_rows()});
      if (!chunk.empty()) blank_label_ = at::zeros_like(read_labels(set, set.row_ids(chunk))[0]);
    });
  }
}

at::Tensor Dataset::read_labels(const Inputs& set, const at::Tensor& row_ids) const {
  if (set.labels() != nullptr) return check_(set.labels()->gather(row_ids), row_ids).contiguous();
  return blank_label_.expand(with_rows(row_ids.numel(), blank_label_.sizes())).contiguous();
}

Batch Dataset::read(Range positions, const Tensors& targets) const {
  std::vector<Tensors> pieces;
  for (size_t i = 0; i < sets_.size(); ++i) {
    const Range part = positions.overlap(spans_[i].positions);
    if (part.empty()) continue;
    Batch batch = sets_[i].read(part.from(spans_[i].positions.begin),
                                take_rows(targets, part.from(positions.begin)));
    if (const int64_t bad =
            range_needer_.empty() ? -1 : first_flagged_row((batch.inputs[0] - 0.5).abs() > 0.501);
        bad >= 0) {
      refuse(
          "{} clamps to values from 0 to 1, and row {} has others. Give the images as they were "
          "before normalising, "
          "with --normalize; for noise, give noise:SIGMA,0",
          range_needer_, batch.row_ids[bad].item<int64_t>());
    }
    if (blank_label_.defined()) batch.labels = read_labels(sets_[i], batch.row_ids);
    sets_[i].check_unchanged();
    if (!targets.empty()) batch.inputs.clear();
    pieces.push_back(batch.tensors());
  }
  Batch all = Batch::of(join_rows(pieces));
  if (!targets.empty()) all.inputs = targets;
  return all;
}

Digests Dataset::digests() const {
  Digests all;
  for (size_t i = 0; i < sets_.size(); ++i) {
    const auto [whole, but_for_images] = sets_[i].digests();
    all.named += spans_[i].prefix + whole + ";";
    all.but_for_images += spans_[i].prefix + but_for_images + ";";
    all.linked += sets_[i].linked_digest();
    sets_[i].check_unchanged();
  }
  return all;
}

std::string Dataset::images_digest(int64_t n_positions) const {
  std::string text;
  for (size_t i = 0; i < sets_.size(); ++i) {
    const Range done = spans_[i].positions.overlap({0, n_positions});
    if (!done.empty()) text += fmt::format("{:x};", sets_[i].images_digest(done.size()));
  }
  return text;
}

}  // namespace dropcast

#include "tasks/classes.h"

#include "support/errors.h"

namespace dropcast {
namespace {

OutputReading choose_kind(const TaskSettings& settings, const Analysis& model) {
  static const std::map<std::string, OutputKind> kinds = {
      {"logits", OutputKind::kLogits},
      {"probabilities", OutputKind::kProbabilities},
      {"log-probabilities", OutputKind::kLogProbabilities}};
  // Stored results come without their graph.
  OutputReading reading =
      model.graph.outputs.empty() ? OutputReading() : read_output_kind(model.graph);
  if (kinds.contains(settings.output_kind)) {
    reading.kind = kinds.at(settings.output_kind);
  } else if (settings.output_kind != "auto") {
    refuse("--output-kind {} is not for --task {}", settings.output_kind, settings.name);
  } else if (reading.kind == OutputKind::kUnknown) {
    refuse(
        "after {}, the graph does not show what the model's output is. Say so with "
        "--output-kind logits, probabilities or log-probabilities",
        reading.culprit);
  }
  return reading;
}

}  // namespace

Classes::Classes(const TaskSettings& settings, const Analysis& model, bool has_classes_first)
    : output_shape(only_output(model, settings.name).row_shape),
      unit_shape(output_shape),
      is_classes_first(has_classes_first),
      ignore_index(settings.ignore_index) {
  const OutputReading reading = choose_kind(settings, model);
  kind = reading.kind;
  if (has_classes_first && output_shape.size() < 2) {
    refuse(
        "--task segmentation needs an output of [rows, classes, pixels...], and a row of the "
        "model's has the shape {}",
        shape_text(output_shape));
  }
  // A classifier that ends in a convolution gives [classes, 1, 1].
  while (!has_classes_first && unit_shape.size() > 2 && unit_shape.back() == 1 &&
         unit_shape.end()[-2] == 1) {
    unit_shape.resize(unit_shape.size() - 2);
  }
  if (!has_classes_first && unit_shape.size() > 2) {
    refuse(
        "--task classification takes [rows, classes] or [rows, tokens, classes], and a row of "
        "the model's output has the shape {}. Try --task segmentation",
        shape_text(output_shape));
  }
  if (unit_shape.empty()) unit_shape = {1};
  const auto axis = has_classes_first ? unit_shape.begin() : unit_shape.end() - 1;
  is_multi_label = settings.multi_label || (reading.is_sigmoid && *axis > 1);
  is_binary = is_multi_label || *axis == 1;
  if (!is_binary) n_classes = *axis;
  if (!is_multi_label) unit_shape.erase(axis);
}

Shape Classes::stored_shape() const {
  Shape shape = unit_shape;
  if (!is_multi_label) shape.insert(is_classes_first ? shape.begin() : shape.end(), n_classes);
  return shape;
}

at::Tensor Classes::to_stored(const at::Tensor& output) const {
  Shape shape = with_rows(output.size(0), with_rows(output.size(1), stored_shape()));
  if (is_binary && !is_multi_label) shape.end()[stored_axis()] = 1;
  const at::Tensor x = output.to(at::kFloat).reshape(shape);
  const bool is_logit = kind == OutputKind::kLogits;
  if (!is_binary && is_logit) return at::softmax(x, stored_axis());
  at::Tensor p = kind == OutputKind::kLogProbabilities ? x.exp() : x;
  if (is_logit) p = x.sigmoid();
  if (!is_binary || is_multi_label) return p;
  return at::cat({is_logit ? (-x).sigmoid_() : 1 - p, p}, stored_axis());
}

at::Tensor Classes::classes_last(const at::Tensor& stored) const {
  return is_multi_label ? at::stack({1 - stored, stored}, -1) : stored.movedim(stored_axis(), -1);
}

at::Tensor Classes::from_classes_last(const at::Tensor& probabilities) const {
  return is_multi_label ? probabilities.select(-1, 1) : probabilities.movedim(-1, stored_axis());
}

at::Tensor Classes::check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const {
  at::Tensor values = labels.to(at::kDouble);
  if (!is_multi_label && values.sizes().slice(1) == stored_shape()) {
    const at::Tensor flags = classes_last(values);
    const int64_t bad =
        first_flagged_row(((flags != 0) & (flags != 1)).any(-1) | (flags.sum(-1) != 1));
    if (bad >= 0) {
      refuse(
          "the labels have a value for each class, but row {} is not one-hot. If rows may have "
          "several labels, give --multi-label",
          row_ids[bad].item<int64_t>());
    }
    values = flags.argmax(-1);
  }
  values = reshape_labels(values, unit_shape);
  const at::Tensor is_ignored = values == ignore_index;
  const at::Tensor is_bad =
      ~is_ignored & ~((values >= 0) & (values < n_classes) & (values == values.floor()));
  if (const int64_t bad = first_flagged_row(is_bad); bad >= 0) {
    refuse(
        "row {} of the labels has {}, but the classes are 0 to {}. To leave such labels out, "
        "give --ignore-index",
        row_ids[bad].item<int64_t>(), values[bad].masked_select(is_bad[bad])[0].item<double>(),
        n_classes - 1);
  }
  return values.masked_fill(is_ignored, -1).to(at::kInt);
}

void Classes::for_each_labelled(
    const Source& mean, const Source& labels,
    const std::function<void(const at::Tensor&, const at::Tensor&)>& visit) const {
  for_each_chunk(mean, [&](Range rows) {
    const int64_t n_at_once = ceil_div(kValuesAtOnce, n_classes);
    const Tensors truths = labels.read(rows).flatten().to(at::kLong).split(n_at_once);
    const Tensors pieces = classes_last(mean.read(rows)).reshape({-1, n_classes}).split(n_at_once);
    for (size_t i = 0; i < pieces.size(); ++i) {
      const at::Tensor kept = (truths[i] >= 0).nonzero().flatten();
      if (kept.numel() == truths[i].numel()) {
        visit(pieces[i], truths[i]);
      } else if (kept.numel() > 0) {
        visit(pieces[i].index_select(0, kept), truths[i].index_select(0, kept));
      }
    }
  });
}

}  // namespace dropcast

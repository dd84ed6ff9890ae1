#include "tasks/task.h"

#include <map>

#include "support/errors.h"
#include "tasks/kinds.h"

namespace dropcast {
namespace {

#define DROPCAST_LIST_TASK(name) {#name, make_##name},
const std::map<std::string, MakeTask*> kTasks = {DROPCAST_TASKS(DROPCAST_LIST_TASK)};

Shape without_ones(at::IntArrayRef shape) {
  Shape result = shape.vec();
  std::erase(result, 1);
  return result;
}

}  // namespace

std::unique_ptr<Task> make_task(const Settings& settings, const Analysis& model) {
  for (const ModelOutput& output : model.outputs) {
    if (at::isComplexType(output.dtype) || c10::multiply_integers(output.row_shape) == 0) {
      refuse("the model's output {} is complex or empty. Choose another with --output",
             output.name);
    }
  }
  if (settings.cases.are_cases) return make_cases(settings, model);
  std::unique_ptr<Task> task = kTasks.at(settings.task.name)(settings.task, model);
  return model.added_outputs.empty()
             ? std::move(task)
             : make_augmented(
                   std::move(task), model,
                   settings.save_samples || compares_samples(settings) || settings.task.fits_noise);
}

at::Tensor SetArrays::row_means(const at::Tensor& values, Range rows) const {
  const at::Tensor padding = has("padding") ? read("padding", rows) : at::Tensor();
  const at::Tensor flat =
      (padding.defined() ? values.masked_fill(along_tokens(padding, values), 0) : values)
          .reshape({rows.size(), -1});
  at::Tensor sums = at::zeros({rows.size()}, at::kDouble);
  for (const at::Tensor& piece : flat.split(kValuesAtOnce, 1))
    sums += piece.sum(1, false, at::kDouble);
  if (!padding.defined()) return sums / flat.size(1);
  return sums / ((~padding).sum(1).clamp_min(1) * (flat.size(1) / padding.size(1)));
}

bool compares_samples(const Settings& settings) {
  return settings.task.rank_by == "batch_bald" || !settings.target.inputs.empty();
}

int64_t count_saved(const Task& task) {
  int64_t n_values = 0;
  for (const auto& array : task.samples()) n_values += c10::multiply_integers(array.second);
  return n_values;
}

std::vector<std::string> task_names() {
  return collect(kTasks, [](const auto& entry) { return entry.first; });
}

const ModelOutput& only_output(const Analysis& model, const std::string& task) {
  if (model.outputs.size() > 1) {
    refuse("--task {} takes one output, and the model has several: {}. Choose with --output", task,
           fmt::join(collect(model.outputs, &ModelOutput::name), ", "));
  }
  if (!at::isFloatingType(model.outputs[0].dtype)) {
    refuse(
        "--task {} needs floats, and the model's output is {}. Return the scores, not the argmax",
        task, dtype_text(model.outputs[0].dtype));
  }
  return model.outputs[0];
}

at::Tensor reshape_labels(const at::Tensor& labels, const Shape& shape) {
  if (without_ones(labels.sizes().slice(1)) != without_ones(shape)) {
    refuse("the labels of a row have the shape {}, but the model's output calls for {}",
           shape_text(labels.sizes().slice(1)), shape.empty() ? "one number" : shape_text(shape));
  }
  return labels.reshape(with_rows(labels.size(0), shape));
}

at::Tensor finite_labels(const at::Tensor& labels, const Shape& shape, const at::Tensor& row_ids) {
  at::Tensor values = reshape_labels(labels, shape).to(at::kDouble);
  if (const int64_t bad = first_flagged_row(~values.isfinite()); bad >= 0)
    refuse("row {} of the labels is NaN or infinite", row_ids[bad].item<int64_t>());
  return values;
}

at::ScalarType result_dtype(at::ScalarType dtype) {
  return dtype == at::kDouble || dtype == at::kLong ? at::kDouble : at::kFloat;
}

}  // namespace dropcast

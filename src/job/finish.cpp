#include "job/finish.h"

#include "gpu/fence.h"
#include "support/errors.h"

namespace dropcast {
namespace {

void add_with_prefix(Arrays& arrays, const std::string& prefix, const Arrays& others,
                     const std::vector<std::string>& names) {
  for (const Array& array : others) {
    if (std::ranges::count(names, array.name) > 0)
      arrays.push_back({prefix + array.name, array.rows});
  }
}

/// Splits the variances and the mutual information of `pooled` in two parts that add up to them.
void add_members(Arrays& pooled, const Task& task, const Batch& batch, const Estimates& estimates,
                 const at::Tensor& n_samples, bool is_scored) {
  const Arrays totals = pooled;
  const auto is_variance = [](const Array& array) { return array.name.starts_with("variance"); };
  const auto n_members = static_cast<double>(estimates.sampled.size());
  std::map<size_t, at::Tensor> means;
  for (size_t member = 0; member < estimates.sampled.size(); ++member) {
    const Arrays own = task.finish(estimates.sampled[member], batch);
    if (is_scored) add_with_prefix(pooled, member_prefix(member), own, task.arrays_read(true));
    for (size_t i = 0; i < own.size(); ++i) {
      if (!is_variance(own[i]) && own[i].name != "mutual_information") continue;
      means[i] = own[i].rows / n_members + (member == 0 ? at::zeros_like(own[i].rows) : means[i]);
    }
  }
  for (auto& [i, within] : means) {
    const auto& [name, total] = totals[i];
    if (is_variance(totals[i])) {
      const at::Tensor n = n_samples.view(with_rows(-1, Shape(total.dim() - 1, 1)));
      within = (within * (n - n_members) / (n - 1)).to(total.scalar_type());
    }
    within = at::minimum(within, total);
    pooled.push_back({"within_" + name, within});
    pooled.push_back({"between_" + name, total - within});
  }
}

at::Tensor largest_errors(const Task& task, const at::Tensor& errors, const at::Tensor& padding) {
  at::Tensor judged = errors.narrow(1, 0, task.n_judged());
  if (padding.defined()) {
    judged = judged.clone();
    judged.narrow(1, 0, task.n_of_first_output())
        .unflatten(1, {padding.size(1), -1})
        .masked_fill_(padding.unsqueeze(2), 0);
  }
  return judged.amax(1).to(at::kFloat);
}

void blank_padding(Arrays& arrays, const at::Tensor& padding) {
  for (auto& [name, rows] : arrays) {
    if (rows.dim() > 1)
      rows = rows.masked_fill(along_tokens(padding, rows), name == "prediction" ? -1 : 0);
  }
}

}  // namespace

Arrays make_arrays(const CompiledModel& model, const Batch& batch, int64_t part,
                   const Estimates& estimates, bool is_scored) {
  const Task& task = model.part_task();
  const Estimate all = Estimate::pooled(estimates.sampled);
  Arrays arrays = task.finish(all, batch);
  if (estimates.sampled.size() > 1)
    add_members(arrays, task, batch, estimates, all.n_samples, is_scored);
  const at::Tensor padding = model.parts().of(batch.padding, part);
  if (padding.defined() && task.blank_output()) blank_padding(arrays, padding);
  if (padding.defined()) arrays.push_back({"padding", padding.contiguous()});
  if (std::ranges::count(arrays, "standard_error", &Array::name) == 0)
    arrays.push_back({"standard_error", largest_errors(task, all.error, padding)});
  if (model.stopping().tolerance) arrays.push_back({"n_samples", all.n_samples.to(at::kLong)});
  arrays.push_back({"rows", batch.row_ids});
  if (batch.labels.defined()) arrays.push_back({"labels", batch.labels});
  if (!estimates.plain.empty()) {
    add_with_prefix(arrays, kPlainPrefix, task.finish(Estimate::pooled(estimates.plain), batch),
                    task.scored_arrays());
  }
  for (Array& array : arrays) array.rows = download(array.rows);
  Fence(model.cluster.device()).wait();
  return arrays;
}

void check_finite(const Settings& settings, const Estimates& estimates, const at::Tensor& row_ids) {
  for (const std::vector<Estimate>* members : {&estimates.sampled, &estimates.plain}) {
    for (int64_t member = 0; member < std::ssize(*members); ++member) {
      const Estimate& estimate = (*members)[member];
      const int64_t bad =
          first_flagged_row(~(estimate.mean.sum(1) + estimate.variance.sum(1)).isfinite());
      if (bad < 0) continue;
      for_member(settings, member, [&] {
        refuse("the model's output for row {} is NaN or infinite{}", row_ids[bad].item<int64_t>(),
               settings.task.output_kind.starts_with("mean-") ? ", or its variance is not above 0"
                                                              : "");
      });
    }
  }
}

}  // namespace dropcast

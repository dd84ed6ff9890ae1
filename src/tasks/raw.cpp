// Statistics of the model's outputs as they are.

#include <regex>

#include "support/errors.h"
#include "tasks/kinds.h"

namespace dropcast {
namespace {

class Raw final : public Task {
 public:
  explicit Raw(std::vector<ModelOutput> outputs) : outputs_(std::move(outputs)) {
    std::set<std::string> taken;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      dtype_ = at::promote_types(dtype_, result_dtype(outputs_[i].dtype));
      // A dict's key may hold anything, and becomes part of a file name.
      std::string name =
          std::regex_replace(outputs_[i].name.substr(0, 100), std::regex("[^\\w.-]"), "_");
      while (!taken.insert(name).second) name += "_";
      suffixes_.push_back(i == 0 ? "" : "." + name);
    }
  }

  at::Tensor check_labels(const at::Tensor& /*labels*/,
                          const at::Tensor& /*row_ids*/) const override {
    refuse(
        "--task raw has no use for labels. Give --task classification, regression or segmentation");
  }

  Features features(const Tensors& outputs, const at::Tensor& /*labels*/) const override {
    const Tensors flat = collect(outputs, [&](const at::Tensor& output) {
      return output.reshape({output.size(0), output.size(1), -1}).to(dtype_);
    });
    return {flat.size() == 1 ? flat[0] : at::cat(flat, 2), {}};
  }

  std::vector<std::pair<std::string, Shape>> samples() const override {
    std::vector<std::pair<std::string, Shape>> arrays;
    arrays.reserve(outputs_.size());
    for (size_t i = 0; i < outputs_.size(); ++i) {
      arrays.emplace_back("samples" + suffixes_[i], outputs_[i].row_shape);
    }
    return arrays;
  }

  Arrays finish(const Estimate& estimate, const Batch& batch) const override {
    Arrays arrays;
    int64_t offset = 0;
    for (size_t i = 0; i < outputs_.size(); ++i) {
      const int64_t n_values = c10::multiply_integers(outputs_[i].row_shape);
      const auto part = [&](const at::Tensor& all) {
        return all.narrow(1, offset, n_values)
            .to(result_dtype(outputs_[i].dtype))
            .reshape(with_rows(batch.row_ids.size(0), outputs_[i].row_shape));
      };
      arrays.push_back({"mean" + suffixes_[i], part(estimate.mean)});
      arrays.push_back({"variance" + suffixes_[i], part(estimate.variance)});
      offset += n_values;
    }
    return arrays;
  }

  int64_t n_judged() const override { return count_saved(*this); }

  Columns columns(const SetArrays& set, Range rows) const override {
    Columns columns;
    add_value_columns(columns, "mean", set.read("mean", rows));
    columns.push_back({"variance", set.row_means(set.read("variance", rows), rows), 1});
    return columns;
  }

  std::vector<std::string> scores() const override { return {"variance"}; }

  void conclude(const SetArrays& /*main*/, Json& summary) const override {
    for (size_t i = 0; i < outputs_.size(); ++i) {
      summary["output_files"][outputs_[i].name] = "mean" + suffixes_[i] + ".npy";
    }
  }

 private:
  std::vector<ModelOutput> outputs_;
  std::vector<std::string> suffixes_;
  at::ScalarType dtype_ = at::kFloat;
};

}  // namespace

std::unique_ptr<Task> make_raw(const TaskSettings& /*settings*/, const Analysis& model) {
  return std::make_unique<Raw>(model.outputs);
}

}  // namespace dropcast

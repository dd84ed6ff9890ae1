#pragma once

#include "model/edit.h"
#include "plan/plan.h"

namespace dropcast {

/// A chain of layers with random weights.
class Net final : public ModelFile {
 public:
  Net() : value_(Operand::of(graph_.new_value())) { graph_.inputs = {value_.value}; }

  Net& then(const std::string& op, std::vector<Operand> args = {}) {
    args.insert(args.begin(), value_);
    value_ = graph_.append({nullptr, {}, {}, op, {}}, aten_op(op), std::move(args));
    return *this;
  }
  Net& drop(const std::string& op = "dropout") { return then(op, {number(0.3), number(true)}); }
  Net& linear(int64_t n_in, int64_t n_out) {
    return then("linear", {weight({n_out, n_in}), weight({n_out})});
  }
  Net& conv(int64_t n_in, int64_t n_out, int64_t size, int64_t stride = 1, int64_t padding = 0) {
    return then("conv2d",
                {weight({n_out, n_in, size, size}), weight({n_out}), pair(stride), pair(padding)});
  }
  Net& norm(int64_t n) {
    return then("batch_norm",
                {weight({n}), weight({n}), weight({n}), add_weight(graph_, "v", at::rand({n}) + 1),
                 number(true), number(0.1), number(1e-5), number(true)});
  }
  Net& pool(int64_t size, int64_t stride, int64_t padding) {
    return then("max_pool2d", {pair(size), pair(stride), pair(padding)});
  }
  Net& flatten() { return then("flatten.using_ints", {number(1)}); }

  Net& attend() {
    return then("scaled_dot_product_attention", {value_, value_, {}, number(0.2), number(true)});
  }
  /// Drops the value, and concatenates the result with the value itself.
  Net& skip_dropout() {
    const Operand skip = value_;
    drop();
    value_ = graph_.append({}, aten_op("cat"),
                           {Operand::list(c10::TensorType::get(), {skip, value_}), number(1)});
    return *this;
  }

  std::string format() const override { return "test"; }
  const std::vector<InputSpec>& inputs() const override { return inputs_; }
  at::ScalarType float_type() const override { return at::kFloat; }
  Batches batches() const override { return {}; }
  Model model(const Tensors& /*examples*/) const override {
    Model model{graph_, {"output"}};
    model.graph.outputs = {value_.value};
    return model;
  }

  Analysis analysis(const at::Tensor& rows) const { return analyse(*this, {rows}, {}); }
  Plan plan(const at::Tensor& rows) const {
    return make_plan(analysis(rows), {Rewrites::kAll, at::kCPU, 64});
  }

 private:
  Operand weight(const Shape& shape) { return add_weight(graph_, "w", at::randn(shape) / 3); }
  static Operand pair(int64_t size) { return to_operand(Shape{size, size}); }

  std::vector<InputSpec> inputs_{{"x"}};
  Graph graph_;
  Operand value_;
};

}  // namespace dropcast

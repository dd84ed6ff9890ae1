#pragma once

#include "model/frame.h"

namespace dropcast {

/// A language model's last layer and what follows it, which take each token on its own.
class Head {
 public:
  /// Cuts it off a file's graph, whose output is then what the layer takes. If the graph does not
  /// show such a layer, it stays whole, and the head does nothing.
  static Head cut(Graph& graph);

  bool is_cut() const { return weight_.defined(); }
  int64_t n_outputs(int64_t n_inputs) const { return is_cut() ? weight_.size(0) : n_inputs; }
  /// Lays the weights out for the CPU.
  void prepare();
  /// From float32 [tokens, features] to float32 logits of its own.
  at::Tensor run(const at::Tensor& features) const;

 private:
  at::Tensor weight_;
  at::Tensor bias_;
  at::Tensor prepared_;
  Program rest_;
};

}  // namespace dropcast

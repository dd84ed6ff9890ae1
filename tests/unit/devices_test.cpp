#include <gtest/gtest.h>

#include "model/frame.h"
#include "net.h"

#include "sampler/self_check.h"

namespace dropcast {
namespace {

// The meta device has shapes and no numbers, and like a GPU it refuses to mix with CPU tensors.
TEST(Devices, APlannedGraphLeavesNoTensorOnTheCpu) {
  const at::Tensor rows = at::rand({2, 3, 8, 8});
  Net net;
  net.conv(3, 4, 3)
      .norm(4)
      .drop("feature_alpha_dropout")
      .then("relu_")
      .attend()
      .flatten()
      .drop()
      .linear(144, 5);
  PlanRequest request;
  request.augment = {
      {"hflip", "rotate:9", "crop:1", "cutout:1,2", "noise", "color-jitter:0.1,0.1,0.1,0.1"},
      {0.5},
      {2}};
  Graph graph = make_plan(net.model(), {rows}, request).pure;
  Frame real(graph, {rows}, {at::kCPU, 2});
  int n_checked = 0;
  for (const Node& node : graph.nodes) {
    Stack arguments = real.arguments(node);
    for (c10::IValue& argument : arguments) {
      if (argument.isTensor()) argument = argument.toTensor().to(at::kMeta);
    }
    try {
      node.op->call(arguments, {at::kMeta, 2});
      EXPECT_TRUE(arguments.at(0).toTensor().is_meta()) << node.label();
      ++n_checked;
    } catch (const c10::NotImplementedError&) {
      // Python registers the shape rules of many operations, so LibTorch alone lacks them.
      std::cout << "no meta kernel for " << node.label() << '\n';
    }
    real.step(node);
  }
  EXPECT_GT(n_checked, 20);
}

TEST(Devices, DrawAsTheHostDoes) {
  EXPECT_NO_THROW(check_draws(at::hasCUDA() ? at::Device(at::kCUDA, 0) : at::kCPU));
}

}  // namespace
}  // namespace dropcast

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
  for (auto& entry : graph.weights) entry.second.tensor = entry.second.tensor.to(at::kMeta);
  int n_tensors = 0;
  Program(graph).run({rows.to(at::kMeta)}, {at::kMeta, 2},
                     [&](const Node& node, const Frame& frame) {
                       EXPECT_TRUE(frame[node.output()].toTensor().is_meta()) << node.label();
                       ++n_tensors;
                     });
  EXPECT_GT(n_tensors, 25);
}

TEST(Devices, DrawAsTheHostDoes) {
  EXPECT_NO_THROW(check_draws(at::hasCUDA() ? at::Device(at::kCUDA, 0) : at::kCPU));
}

}  // namespace
}  // namespace dropcast

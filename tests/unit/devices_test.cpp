#include <ATen/record_function.h>
#include <c10/util/ScopeExit.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/library.h>

#include "gpu/gpu.h"
#include "net.h"
#include "sampler/kernel_checks.h"
#include "sampler/self_check.h"

namespace dropcast {
namespace {

/// Python registers the shape rules of many operations, so LibTorch alone lacks them.
void shape_from_cpu(const c10::OperatorHandle& op, Stack* stack) {
  const auto n_arguments = static_cast<int64_t>(op.schema().arguments().size());
  const auto move = [&](int64_t n, at::Device device) {
    for (auto value = stack->end() - n; value != stack->end(); ++value) {
      if (value->isTensor() && value->toTensor().defined())
        *value = at::zeros_like(value->toTensor(), device);
    }
  };
  const at::DisableRecordFunctionGuard unseen;
  move(n_arguments, at::kCPU);
  op.callBoxed(stack);
  move(static_cast<int64_t>(op.schema().returns().size()), at::kMeta);
}

std::vector<std::string> ops_on_cpu;

std::unique_ptr<at::ObserverContext> note_cpu_tensors(const at::RecordFunction& call) {
  for (const c10::IValue& input : call.inputs()) {
    if (input.isTensor() && input.toTensor().defined() && input.toTensor().is_cpu() &&
        input.toTensor().dim() > 0) {
      ops_on_cpu.emplace_back(call.name());
    }
  }
  return nullptr;
}

Tensors run_on_meta(const Program& program, const Tensors& inputs, const Tile& tile) {
  Graph graph = program.graph();
  for (auto& entry : graph.weights) entry.second.tensor = entry.second.tensor.to(at::kMeta);
  const auto watch =
      at::addThreadLocalCallback(at::RecordFunctionCallback(note_cpu_tensors).needsInputs(true));
  const auto stop = c10::make_scope_exit([&] { at::removeCallback(watch); });
  return Program(graph).run(inputs, tile);
}

// The meta device has shapes and no numbers, so no site draws and nothing can be read back.
TEST(Devices, APlannedGraphLeavesNoTensorOnTheCpu) {
  torch::Library rules(torch::Library::IMPL, "aten", c10::DispatchKey::Meta, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") ||
        op->hasKernelForDispatchKey(c10::DispatchKey::Meta))
      continue;
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CPU) && name.name != "aten::convolution")
      continue;
    rules.impl(c10::toString(name).c_str(),
               torch::CppFunction::makeFromBoxedFunction<&shape_from_cpu>());
  }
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
  ModelRequest request;
  request.augment = {
      {"hflip", "rotate:9", "crop:1", "cutout:1,2", "noise", "color-jitter:0.1,0.1,0.1,0.1"},
      {0.5},
      {2}};
  const Program program(analyse(net, {rows}, request).graph);
  const Tensors outputs = run_on_meta(program, {rows.to(at::kMeta)}, {at::kMeta, 2});
  EXPECT_TRUE(outputs.at(0).is_meta());
  EXPECT_EQ(outputs[0].sizes(), (Shape{2, 5}));
  EXPECT_THAT(ops_on_cpu, testing::IsEmpty());
}

TEST(Devices, PassTheChecksAtStartUp) {
  EXPECT_NO_THROW(check_masks(at::kCPU));
  if (list_gpus().empty()) return;
  const Gpu gpu = list_gpus()[0];
  use_gpu(gpu.device());
  EXPECT_NO_THROW(check_masks(gpu.device()));
  Net net;
  net.conv(3, 4, 3).then("group_norm", {number(2)}).attend();
  const Graph model = net.analysis(at::rand({2, 3, 8, 8})).graph;
  for (const Arithmetic arithmetic : {Arithmetic::kHalf, Arithmetic::kBFloat}) {
    Kernels kernels;
    EXPECT_THAT(check_gpu_kernels(gpu, model, arithmetic, kernels), testing::Each(""));
    for (size_t i = 0; i < kKernelNames.size(); ++i)
      EXPECT_TRUE(kernels.has(static_cast<Kernel>(i))) << kKernelNames.at(i);
  }
}

TEST(Devices, TilesShrinkToOneSampleOfOneRow) {
  for (const int64_t n_samples : {0, 1, 5, 64, 1000}) {
    std::optional<Tiling> tiling = Tiling{100, 96, 30, 64};
    int64_t before = INT64_MAX;
    for (; tiling; tiling = shrink_tiling(*tiling, 50, n_samples)) {
      const int64_t n_rows =
          n_samples == 0 ? tiling->shared_rows : rows_in_tile(*tiling, n_samples);
      const int64_t n_items =
          std::min<int64_t>(n_rows, 50) * std::clamp<int64_t>(n_samples, 1, tiling->tile_samples);
      ASSERT_LT(n_items, before);
      before = n_items;
    }
    EXPECT_EQ(before, 1);
  }
}

}  // namespace
}  // namespace dropcast

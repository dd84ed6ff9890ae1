// Random chains on operands that lie anyhow, against ATen in float64.

#include "kernels/chain.h"

#include <hwy/targets.h>

#include "chance.h"
#include "sampler/self_check.h"

namespace dropcast {
namespace {

at::Tensor take_in_aten(const Chain::Step& step, const at::Tensor& x, const at::Tensor& operand) {
  switch (step.kind) {
    case StepKind::kLoad:
      return operand;
    case StepKind::kAdd:
      return x + step.a * operand;
    case StepKind::kMultiply:
      return x * operand;
    case StepKind::kDivide:
      return x / operand;
    case StepKind::kQuotient:
      return x / step.a;
    case StepKind::kScale:
      return x * step.a + step.b;
    case StepKind::kClamp:
      return x.clamp(step.a, step.b);
    case StepKind::kLeakyRelu:
      return at::leaky_relu(x, step.a);
    case StepKind::kElu:
      return at::elu(x, step.a / static_cast<double>(step.b), step.b, step.c);
    case StepKind::kGelu:
      return at::gelu(x);
    case StepKind::kTanhGelu:
      return at::gelu(x, "tanh");
    case StepKind::kSilu:
      return at::silu(x);
    case StepKind::kSigmoid:
      return x.sigmoid();
    case StepKind::kTanh:
      return x.tanh();
    case StepKind::kHardSwish:
      return at::hardswish(x);
    case StepKind::kLayerNorm:
      return at::layer_norm(x, {x.size(-1)}, {}, {}, step.a);
    case StepKind::kRmsNorm:
      return x * (x.square().mean(-1, true) + step.a).rsqrt();
    case StepKind::kSoftmax:
      return x.softmax(-1);
    default:
      return x;
  }
}

class RandomChain {
 public:
  RandomChain(Chance& chance, at::Device device)
      : chance_(chance), device_(device), tile_(chance.tile(chance.pick({3, 40}))) {
    const int64_t rank = chance.size(4);
    for (int64_t axis = 0; axis < rank; ++axis) shape_.push_back(chance.size(4));
    shape_.back() = chance.pick<int64_t>({chance.size(20), 8 * chance.size(5), chance.size(70)});
    if (rank <= 2 && chance.size(3) == 1) shape_.back() = 500 + chance.size(kLongestLine - 500);
    rows_ = chance.flag() ? Layout{} : Layout{chance.size(rank) - 1, chance.size(2)};
    if (rows_ == Layout{} && rank > 1) shape_[0] = 1;
    shape_[rows_.axis] *= rows_.before * tile_.batch_size();
    chain_.stream = {5, rows_, chance.size(4) == 1};
    chain_.drop = chance.pick({plain_drop(0.3), alpha_drop(0.2), plain_drop(0.6), plain_drop(1)});
    chain_.drop.stratum = chance.pick({0, 0, 8, 24});
    const bool has_lines = rows_.axis < rank - 1 && chance.size(3) == 1;
    if (has_lines) chain_.axis = rank - 1;
    if (!has_lines && rows_.axis == 0 && rank > 1 && chance.flag()) chain_.axis = 1;

    add(StepKind::kLoad);
    const int64_t n_steps = chance.size(5);
    const int64_t masked = chance.size(n_steps + 1) - 1;
    for (int64_t i = 0; i < n_steps; ++i) {
      const auto kind = static_cast<StepKind>(chance.size(has_lines ? 19 : 16));
      const bool is_free = kind != StepKind::kMask && chance.size(3) > 1;
      add(i == masked ? StepKind::kMask
          : is_free   ? kind
                      : chance.pick({StepKind::kAdd, StepKind::kMultiply}));
    }
    add(StepKind::kStore);
  }

  void check() {
    const Tensors results = run_chain(std::move(chain_), moved(tile_, device_, chance_.flag()));
    ASSERT_EQ(results.size(), expected_.size());
    for (size_t i = 0; i < results.size(); ++i) {
      const at::Tensor actual = results[i].cpu();
      ASSERT_EQ(actual.sizes(), expected_[i].sizes());
      const double tolerance = actual.element_size() == 4 ? 2e-5 : 5e-3;
      EXPECT_TRUE(at::allclose(actual.to(at::kDouble), expected_[i], tolerance, 5e-5))
          << "shape " << actual.sizes() << ", store " << i;
    }
  }

 private:
  Format any_format() {
    return device_.is_cpu() ? Format::kFloat
                            : chance_.pick({Format::kFloat, Format::kHalf, Format::kBFloat});
  }

  /// Broadcast, shared, in another order, or part of a wider tensor.
  void give_operand(Chain::Step& step, at::Tensor& whole) {
    Shape shape = shape_;
    step.is_shared = rows_ == Layout{} && shape[0] == tile_.batch_size() && chance_.size(3) == 1;
    if (step.is_shared) shape[0] = tile_.n_rows;
    for (size_t axis = step.is_shared ? 1 : 0; axis < shape.size(); ++axis) {
      if (step.kind != StepKind::kLoad && chance_.size(3) == 1) shape[axis] = 1;
    }
    const int64_t axis = chance_.size(std::ssize(shape)) - 1;
    const auto n_before = chance_.pick<int64_t>({0, 0, 1, 8});
    std::swap(shape[axis], shape.back());
    shape.back() += n_before;
    step.operand = (step.kind == StepKind::kDivide ? at::rand(shape) + 1 : at::randn(shape))
                       .to(device_, dtype_of(any_format()))
                       .slice(-1, n_before)
                       .transpose(axis, -1);
    whole = step.operand.cpu().to(at::kDouble);
    if (step.is_shared) whole = whole.repeat_interleave(tile_.n_samples, 0);
  }

  void add(StepKind kind) {
    Chain::Step step{kind, {}, takes_lines(kind) ? 0.1F : -0.5F, 0.75F, 1.5F};
    at::Tensor operand;
    if (kind <= StepKind::kDivide) give_operand(step, operand);
    x_ = kind == StepKind::kMask ? apply_dropout(x_.clone(), chain_.stream, chain_.drop, tile_)
                                 : take_in_aten(step, x_, operand);
    if (kind == StepKind::kStore) {
      step.format = any_format();
      expected_.push_back(x_);
    }
    chain_.steps.push_back(step);
  }

  Chance& chance_;
  at::Device device_;
  Tile tile_;
  Shape shape_;
  Layout rows_;
  Chain chain_;
  at::Tensor x_;
  Tensors expected_;
};

void check_random_chains(at::Device device, int n_chains) {
  Chance chance(7);
  for (int trial = 0; trial < n_chains; ++trial) {
    SCOPED_TRACE(trial);
    RandomChain(chance, device).check();
  }
}

void check_extremes(at::Device device) {
  const at::Tensor x =
      at::tensor({NAN, -1e30F, -200.F, -20.F, -1e-6F, 0.F, 1e-6F, 20.F, 200.F, 1e9F});
  for (auto kind = static_cast<int>(StepKind::kScale); kind <= static_cast<int>(StepKind::kSoftmax);
       ++kind) {
    const Chain::Step step{static_cast<StepKind>(kind), {}, 0.5F, 0.75F, 1.5F};
    const at::Tensor actual =
        run_chain({{{.operand = x.to(device)}, step, {StepKind::kStore}}}, {device, 1})[0].cpu();
    EXPECT_TRUE(at::allclose(actual.to(at::kDouble), take_in_aten(step, x.to(at::kDouble), {}),
                             1e-5, 1e-12, /*equal_nan=*/true))
        << "step " << kind << actual;
  }
}

TEST(Chains, AreATensOnEveryInstructionSet) {
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    check_random_chains(at::kCPU, 400);
    check_extremes(at::kCPU);
  }
  hwy::SetSupportedTargetsForTest(0);
}

using GpuChains = OnGpu;

TEST_F(GpuChains, AreATens) {
  check_random_chains(gpu, 300);
  check_extremes(gpu);
}

TEST_F(GpuChains, NoteAnOverflowAndNothingLess) {
  for (const float value : {65504.F, 65520.F, -7e4F, INFINITY, NAN}) {
    for (const int64_t width : {5, 16}) {
      Tile tile{gpu, 1};
      tile.overflow = at::zeros({1}, at::kInt).to(gpu);
      const at::Tensor x = at::ones({3, width});
      x[2][-1] = value;
      const at::Tensor stored =
          run_chain({{{.operand = x.to(gpu)},
                      {.kind = StepKind::kStore, .format = Format::kHalf, .is_watched = true}}},
                    tile)[0];
      EXPECT_EQ(tile.overflow.item<int>(), value != 65504);
      tile.overflow.zero_();
      run_chain({{{.operand = stored, .is_watched = true}}}, tile);
      EXPECT_EQ(tile.overflow.item<int>(), value != 65504);
    }
  }
}

TEST_F(GpuChains, SplitFloat32IntoPartsThatAddUp) {
  for (const int64_t width : {1, 13, 24}) {
    const at::Tensor x = at::randn({3, width, 5}) * at::randn({3, 1, 1}).mul(15).exp();
    for (const auto& [format, error] :
         {std::pair{Format::kSplitBFloat, 0x1p-16}, {Format::kSplitTf32, 0x1p-22}}) {
      const Tensors parts =
          run_chain(
              {{{.operand = x.to(gpu)}, {.kind = StepKind::kStore, .format = format}}, {}, {}, 1},
              {gpu, 3})[0]
              .cpu()
              .to(at::kFloat)
              .chunk(3, 1);
      EXPECT_TRUE(parts[1].equal(parts[2]));
      EXPECT_TRUE(at::allclose(parts[0].to(at::kDouble) + parts[1], x.to(at::kDouble), error, 0));
      for (const at::Tensor& part : parts)
        EXPECT_FALSE(part.contiguous().view(at::kInt).bitwise_and(0x1FFF).any().item<bool>());
    }
  }
}

}  // namespace
}  // namespace dropcast

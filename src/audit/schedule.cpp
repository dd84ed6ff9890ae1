#include "audit/schedule.h"

#include <cmath>
#include <numeric>
#include <span>

#include "audit/rounding.h"
#include "random/philox.h"

namespace dropcast {
namespace {

/// The most that are held, or run at once.
constexpr int64_t kMostRowsAtOnce = 8;
constexpr double kShare = 0.02;
constexpr double kNodeSeconds = 2e-5;
constexpr double kNodesInCheck = 50;
/// No row is done in less time than it takes to read and to write.
constexpr double kLeastRowSeconds = 1e-7;

/// A number from 0 to `n` that is fixed, and in step with no order of the rows.
int64_t scatter(int64_t index, int64_t n) {
  return static_cast<int64_t>(philox({static_cast<uint32_t>(index), 0, 0, 0}, {}).w0) % n;
}

/// Each row's largest magnitude in any input.
at::Tensor magnitudes(const Tensors& inputs) {
  at::Tensor largest = at::zeros({inputs[0].size(0)}, at::kDouble);
  for (const at::Tensor& input : inputs) {
    if (input.numel() == 0 || input.is_complex() || !input.is_signed()) continue;
    const at::Tensor rows = input.unsqueeze(-1);
    Shape axes(input.dim());
    std::iota(axes.begin(), axes.end(), 1);
    largest = at::maximum(largest, at::maximum(rows.amax(axes), -rows.amin(axes)).cpu());
  }
  return largest;
}

}  // namespace

Shape AuditSchedule::pick(Range positions) const {
  Shape picked;
  for (int64_t run = positions.begin / stride; run * stride < positions.end; ++run) {
    const int64_t position = run * stride + (run == 0 ? 0 : scatter(run, stride));
    if (position >= positions.begin && position < positions.end) picked.push_back(position);
  }
  for (int64_t position = 2; is_open_ended && position < std::min(positions.end, stride);
       position *= 2) {
    if (position >= positions.begin) picked.push_back(position);
  }
  return picked;
}

int64_t AuditSchedule::sample_for(int64_t step) const {
  return samples.begin + scatter(ceil_div(step, steps_apart), samples.size());
}

int64_t AuditSchedule::part_for(int64_t step) const {
  return scatter(~ceil_div(step, steps_apart), n_parts);
}

AuditSchedule schedule_audit(const Analysis& model, const Plan& plan, const AuditedWork& work,
                             Range samples) {
  // The plan runs at the most that the hardware gives, and the reference on one thread, a few rows
  // at a time. Each check may have extreme rows beside the scheduled ones.
  const double plan_flops_per_s = work.is_on_gpu ? 4e14 : 4e11 * work.n_threads;
  const double reference_flops_per_s = work.is_on_gpu ? 5e12 : 4e10;
  const double weight_bytes_per_s = work.is_on_gpu ? 5e11 : 2e9;
  constexpr double kExtremes = 2;
  constexpr double kTrimmedShare = 0.25;

  const auto [shared, sampled] = model.dense_flops;
  const Graph& file_graph = model.reference.graph().nodes[0].body->graph();
  const auto n_rows = static_cast<double>(model.reference_rows);
  const double run_s =
      (static_cast<double>(file_graph.nodes.size()) + kNodesInCheck) * kNodeSeconds +
      n_rows * (shared + sampled) / reference_flops_per_s +
      static_cast<double>(plan.shared_cost.weight_bytes + plan.sampled_cost.weight_bytes) /
          weight_bytes_per_s;
  const double row_s =
      kLeastRowSeconds + (plan.trimming ? kTrimmedShare : 1) *
                             (plan.shared_cost.flops / work.n_sharing +
                              plan.sampled_cost.flops * static_cast<double>(work.n_samples)) /
                             plan_flops_per_s;
  const double rows_per_run = kExtremes * run_s / kShare / row_s;

  const int64_t n_together = std::clamp<int64_t>(model.reference_rows, 2, kMostRowsAtOnce);
  const int64_t n_filled =
      model.runs_alone.empty() ? std::min(model.reference_rows, n_together) : 1;
  const auto affordable =
      static_cast<int64_t>(std::min(rows_per_run / static_cast<double>(n_filled), 1e15));
  // However short the run, each half of it has a row checked, and each eighth if that takes no
  // time.
  const int64_t n_least = run_s < 0.01 ? 8 : 2;
  const int64_t stride = std::clamp<int64_t>(affordable, 1, ceil_div(work.n_rows, n_least));
  return {stride, std::max<int64_t>(stride * n_together / work.step_rows, 1), samples,
          plan.parts.size()};
}

AuditSchedule schedule_rounding(const Analysis& model, int64_t n_rows, int64_t n_samples,
                                bool is_on_gpu) {
  const double flops_per_s = is_on_gpu ? 4e14 : 1e12;
  const double exact_flops_per_s = is_on_gpu ? 2e13 : 4e10;
  const auto [shared, sampled] = model.dense_flops;
  const double gauge_s =
      (static_cast<double>(model.graph.nodes.size()) + 2 * kNodesInCheck) * kNodeSeconds +
      (shared + sampled * RoundingGauge::kSamples) / exact_flops_per_s;
  const double row_s =
      kLeastRowSeconds + (shared + sampled * static_cast<double>(n_samples)) / flops_per_s;
  const auto affordable = static_cast<int64_t>(std::min(gauge_s / kShare / row_s, 1e15));
  // Each quarter of a short run has a row, if that takes no time.
  return {gauge_s < 0.005 ? std::min(affordable, ceil_div(n_rows, 4)) : affordable};
}

AuditTrail::Choice AuditTrail::choose(int64_t step, Range positions, const Tensors& inputs,
                                      const at::Tensor& lengths) {
  Choice choice;
  for (const int64_t position : schedule_.pick(positions))
    choice.keys.emplace_back(position - positions.begin, position);
  const auto consider = [&](Extreme extreme, const at::Tensor& measures) {
    const auto row = measures.argmax().item<int64_t>();
    const auto measure = measures[row].item<double>();
    if (records_.contains(extreme) && measure <= least_gain_ * records_[extreme]) return;
    records_[extreme] = measure;
    choice.keys.emplace_back(row, extreme);
  };
  consider(kLargest, magnitudes(inputs));
  if (lengths.defined()) {
    consider(kShortest, -lengths);
    consider(kLongest, lengths);
  }
  if (choice.keys.empty()) return choice;
  choice.part = schedule_.part_for(step);
  choice.slots = at::full({positions.size()}, -1, at::kLong);
  choice.tap = std::make_shared<Tap>(
      Tap{schedule_.sample_for(step), std::vector<Tensors>(choice.keys.size())});
  for (int64_t slot = 0; slot < std::ssize(choice.keys); ++slot)
    choice.slots[choice.keys[slot].first] = slot;
  return choice;
}

void AuditTrail::start_after(const Tensors& checked) {
  records_[kLargest] = magnitudes(checked).max().item<double>();
  least_gain_ = 2;
}

void AuditTrail::hold(const Choice& choice, const Tensors& inputs, const at::Tensor& row_ids) {
  const auto copy = [](const Tensors& tensors) { return clone(to_device(tensors, at::kCPU)); };
  for (const auto& [row, key] : choice.keys) {
    held_[key] = {copy(take_rows(inputs, {row, row + 1})),
                  take_rows(row_ids, {row, row + 1}).cpu().clone(),
                  copy(choice.tap->outputs[choice.slots[row].item<int64_t>()]), choice.part};
    held_sample_ = choice.tap->sample;
  }
}

std::string AuditTrail::check(Auditor& auditor) {
  // A row may be extreme in several ways. Another set's row may have its id.
  std::vector<Evidence> rows;
  for (const auto& [key, row] : std::exchange(held_, {})) {
    const auto is_same = [&](const Evidence& other) {
      return other.row_ids.equal(row.row_ids) &&
             std::ranges::equal(other.inputs, row.inputs, at::equal);
    };
    if (std::ranges::none_of(rows, is_same)) rows.push_back(row);
  }
  // The reference makes whole rows, which are large where the plan divides them.
  const int64_t n_at_once = schedule_.n_parts > 1 ? 1 : kMostRowsAtOnce;
  for (int64_t piece = 0; piece * n_at_once < std::ssize(rows); ++piece) {
    const Range range = Range{0, std::ssize(rows)}.piece(piece, n_at_once);
    const std::span some(rows.begin() + range.begin, range.size());
    const Evidence joined{join_rows(collect(some, &Evidence::inputs)),
                          at::cat(collect(some, &Evidence::row_ids)),
                          join_rows(collect(some, &Evidence::outputs)), some[0].part};
    if (std::string mismatch = auditor.check(joined, held_sample_); !mismatch.empty())
      return mismatch;
  }
  return {};
}

}  // namespace dropcast

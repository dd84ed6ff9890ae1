#include "job/noise_fit.h"

#include <boost/math/tools/minima.hpp>

#include "support/errors.h"

namespace dropcast {
namespace {

const std::string kFitSamples = "fit_samples";
const std::string kFitLabels = "fit_labels";
/// [rows, samples]: the squared distance from the label, on the model's scale.
const std::string kFitSquares = "fit_squares";

}  // namespace

NoiseFit::NoiseFit(ArrayStore& store, const CompiledModel& model, const SetInfo& set)
    : store_(store),
      set_{"fit_", set.n_rows, true},
      samples_(store, model, set_),
      deviations_(model.settings.task.target_deviations) {
  if (deviations_.empty()) deviations_ = {1};
}

NoiseFit::~NoiseFit() {
  for (const std::string& name : {kFitSamples, kFitLabels, kFitSquares}) store_.remove(name);
}

void NoiseFit::write(Range rows, int64_t /*part*/, Arrays arrays) {
  const at::Tensor labels =
      std::ranges::find(arrays, "labels", &Array::name)->rows.reshape({rows.size(), -1});
  store_.create(kFitLabels, {set_.n_rows, labels.size(1)}, at::kDouble);
  store_.write(kFitLabels, rows.begin, labels);
}

void NoiseFit::write_samples(Range rows, int64_t part, Range samples, const at::Tensor& values) {
  samples_.write(rows, part, samples, values);
}

void NoiseFit::store_squares(int64_t n_rows) {
  const int64_t n_samples = store_[kFitSamples].n_rows();
  const int64_t n_values = store_[kFitLabels].shape()[1];
  const at::Tensor deviations =
      at::tensor(deviations_, at::kDouble).repeat_interleave(n_values / std::ssize(deviations_));
  store_.create(kFitSquares, {n_rows, n_samples}, at::kDouble);
  const int64_t length = ceil_div(kValuesAtOnce, n_samples * n_values);
  for (int64_t piece = 0; piece * length < n_rows; ++piece) {
    const Range rows = Range{0, n_rows}.piece(piece, length);
    const at::Tensor misses =
        read_samples(store_, kFitSamples, rows) - store_[kFitLabels].read(rows);
    store_.write(kFitSquares, rows.begin, (misses / deviations).square().sum(2).t());
  }
}

double NoiseFit::precision(int64_t n_rows) {
  store_.close_ends(n_rows);
  samples_.close();
  store_squares(n_rows);
  const Source& squares = store_[kFitSquares];
  const auto n_values = static_cast<double>(n_rows * store_[kFitLabels].shape()[1]);
  const auto sum_over_rows = [&](const auto& term) {
    double sum = 0;
    for_each_chunk(squares, [&](Range rows) {
      sum += at::sum(term(squares.read(rows))).template item<double>();
    });
    return sum;
  };
  const auto cost = [&](double log_variance) {
    const double factor = -std::exp(-log_variance) / 2;
    return n_values * log_variance / 2 -
           sum_over_rows([&](const at::Tensor& x) { return (x * factor).logsumexp(1); });
  };
  // The best variance is a weighted mean of the squares, with more weight on a row's nearer
  // samples.
  const double least = sum_over_rows([](const at::Tensor& x) { return x.amin(1); }) / n_values;
  const double most = sum_over_rows([](const at::Tensor& x) { return x.mean(1); }) / n_values;
  if (least < 1e-30)
    refuse(
        "--noise-precision fit finds no noise: the model predicts the calibration labels exactly");
  // A mixture's likelihood can have several peaks, so a grid finds the highest first.
  constexpr int kGridSteps = 16;
  const double step = std::log(most / least) / kGridSteps;
  std::pair best{cost(std::log(least)), std::log(least)};
  for (int i = 1; i <= kGridSteps; ++i)
    best = std::min(best, {cost(std::log(least) + i * step), std::log(least) + i * step});
  return std::exp(
      -boost::math::tools::brent_find_minima(cost, best.second - step, best.second + step, 24)
           .first);
}

}  // namespace dropcast

#include "job/targets.h"

#include "sampler/token_scores.h"

namespace dropcast {

Tensors score_targets(std::deque<MemberRun>& runs, const std::vector<SharedRows>& rows,
                      const at::Tensor& targets, bool is_plain) {
  const Range samples = is_plain ? Range{0, 1} : runs[0].member().samples;
  const auto heads =
      collect(runs, [](const MemberRun& run) { return &run.member().analysis->head; });
  const auto shapes = collect(
      runs, [](const MemberRun& run) { return run.member().analysis->outputs[0].row_shape; });
  int64_t row_bytes = 0;
  for (const Shape& shape : shapes) row_bytes += 4 * samples.size() * c10::multiply_integers(shape);
  const int64_t n_at_once = ceil_div(targets.is_cpu() ? 96 << 20 : 1 << 30, row_bytes);
  // Rows of about one length go together.
  const at::Tensor order = rows[0].lengths.defined() ? rows[0].lengths.argsort(/*stable=*/true, 0)
                                                     : at::arange(rows[0].size());
  const at::Tensor memory =
      targets.new_empty({std::min(n_at_once, order.size(0)) * row_bytes / 4}, at::kFloat);
  std::vector<Tensors> pieces;
  for (const at::Tensor& positions : order.split(n_at_once)) {
    Tensors states;
    int64_t offset = 0;
    for (size_t member = 0; member < runs.size(); ++member) {
      const Shape shape = with_rows(positions.size(0), with_rows(samples.size(), shapes[member]));
      states.push_back(memory.narrow(0, offset, c10::multiply_integers(shape)).view(shape));
      offset += states.back().numel();
      Sampler& sampler = runs[member].sampler();
      const SharedRows some = rows[member].pick(positions);
      if (is_plain) {
        sampler.run_plain(some, states.back().flatten(2));
      } else {
        sampler.run_sampled(some, samples, states.back().flatten(2));
      }
    }
    pieces.push_back(
        score_tokens(heads, states, pick_rows(targets, upload(positions, targets.device()))));
  }
  return pick_rows(join_rows(pieces), upload(order.argsort(), targets.device()));
}

}  // namespace dropcast

#include "sampler/token_scores.h"

#include <ATen/Parallel.h>

namespace dropcast {
namespace {

/// Less would be a denormal number, which is slow.
constexpr double kLeastLog = -70;

/// Uses up `logits`, [tokens, samples, vocabulary]. It fills the first two of `scores`, [tokens,
/// samples, features], and adds the probabilities to `sums`, [tokens, vocabulary].
void score_logits(const at::Tensor& logits, const at::Tensor& ids, const at::Tensor& scores,
                  const at::Tensor& sums) {
  logits.sub_(logits.amax(2, true));
  const at::Tensor chosen =
      logits.gather(2, ids.view({-1, 1, 1}).expand({-1, logits.size(1), 1})).squeeze(2);
  const at::Tensor weights = logits.clamp_min_(kLeastLog).exp();
  const at::Tensor totals = weights.sum(2);
  scores.select(2, kTokenLogProbability).copy_(chosen - totals.log());
  scores.select(2, kTokenOwnEntropy).copy_(totals.log() - logits.mul_(weights).sum(2) / totals);
  sums.unsqueeze(1).baddbmm_(totals.reciprocal().unsqueeze(1), weights);
}

/// On the CPU, one token at a time, so that its samples stay in the cache.
void for_some_tokens(const at::Tensor& tokens, const std::function<void(Range)>& work) {
  if (!tokens.is_cpu()) return work({0, tokens.size(0)});
  at::parallel_for(0, tokens.size(0), 1, [&](int64_t begin, int64_t end) {
    const c10::InferenceMode inference;
    for (int64_t token = begin; token < end; ++token) work({token, token + 1});
  });
}

}  // namespace

Tensors score_tokens(const std::vector<const Head*>& heads, const Tensors& states,
                     const at::Tensor& targets) {
  const at::NoTF32Guard true_float32;
  const int64_t n_samples = states[0].size(1);
  const int64_t n_words = heads[0]->n_outputs(states[0].size(3));
  const at::Tensor is_scored = targets >= 0;
  const Tensors places = at::where(is_scored);
  const at::Tensor ids = targets.index({places[0], places[1]});
  // Each run of a head reads all of its weights, so it needs enough lines.
  const int64_t n_lines =
      targets.is_cpu() ? std::max<int64_t>(7'500'000 / n_words, 128) : ceil_div(1 << 27, n_words);
  const int64_t n_at_once = std::max<int64_t>(std::min<int64_t>(n_lines, 4096) / n_samples, 1);
  const at::Tensor scores =
      states[0].new_empty({std::ssize(heads), ids.size(0), n_samples, kTokenFeatures});
  for (int64_t piece = 0; piece * n_at_once < ids.size(0); ++piece) {
    const Range tokens = Range{0, ids.size(0)}.piece(piece, n_at_once);
    const at::Tensor sums = states[0].new_zeros({tokens.size(), n_words});
    for (size_t member = 0; member < heads.size(); ++member) {
      const Tensors own = states[member]
                              .transpose(1, 2)
                              .index({take_rows(places[0], tokens), take_rows(places[1], tokens)})
                              .split(n_lines, 1);
      const Tensors own_scores =
          take_rows(scores[static_cast<int64_t>(member)], tokens).split(n_lines, 1);
      for (size_t i = 0; i < own.size(); ++i) {
        const at::Tensor logits =
            heads[member]->run(own[i].flatten(0, 1).contiguous()).unflatten(0, {tokens.size(), -1});
        for_some_tokens(sums, [&](Range some) {
          score_logits(take_rows(logits, some), take_rows(ids, some.from(-tokens.begin)),
                       take_rows(own_scores[i], some), take_rows(sums, some));
        });
      }
    }
    const at::Tensor mean = sums.div_(std::ssize(heads) * n_samples);
    scores.slice(1, tokens.begin, tokens.end)
        .select(3, kTokenEntropyOfMean)
        .copy_(-mean.log().mul_(mean).sum(1, true));
  }
  const at::Tensor order = (is_scored.cumsum(1) - 1).index({places[0], places[1]});
  return collect(scores.unbind(), [&](const at::Tensor& own) {
    at::Tensor by_place =
        own.new_zeros({targets.size(0), targets.size(1), n_samples, kTokenFeatures});
    by_place = by_place.index_put_({places[0], order}, own).permute({0, 2, 3, 1});
    const at::Tensor mean = by_place.select(2, kTokenLogProbability).sum(2, true, at::kDouble) /
                            is_scored.sum(1).view({-1, 1, 1});
    return at::cat({mean.to(at::kFloat), by_place.flatten(2)}, 2);
  });
}

}  // namespace dropcast

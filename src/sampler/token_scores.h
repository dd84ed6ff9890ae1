#pragma once

#include "plan/head.h"

namespace dropcast {

/// The features of a sample of a likelihood are the mean log-probability of a row's targets, and
/// then these for each of them, from the first place on and with zeros after the last.
enum TokenFeature : uint8_t {
  kTokenLogProbability,
  kTokenOwnEntropy,
  kTokenEntropyOfMean,
  kTokenFeatures
};

/// Each member's features, [rows, samples, 1 + kTokenFeatures * tokens], from what its head takes,
/// [rows, samples, tokens, width]. The mean is over all members' samples. Only a few tokens'
/// distributions exist at a time.
Tensors score_tokens(const std::vector<const Head*>& heads, const Tensors& states,
                     const at::Tensor& targets);

}  // namespace dropcast

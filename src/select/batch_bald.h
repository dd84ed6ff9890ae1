#pragma once

#include "select/choice.h"
#include "select/pool.h"

namespace dropcast {

/// Collective. BatchBALD (Kirsch et al., 2019): each row in turn is the one that adds the most to
/// the mutual information between the batch's labels and the samples. The batch's joint outcomes
/// are all counted while there are at most `n_draws`, and as many are drawn after that.
Choice choose_batch(const Pool& pool, int64_t n_picks, int64_t n_draws, uint64_t seed);

}  // namespace dropcast

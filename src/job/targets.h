#pragma once

#include <deque>

#include "job/member_run.h"

namespace dropcast {

/// For a likelihood: each member's features of a batch, as `score_tokens` has them. `rows` are each
/// member's. A few rows at a time are sampled, since all samples of a row are held together.
Tensors score_targets(std::deque<MemberRun>& runs, const std::vector<SharedRows>& rows,
                      const at::Tensor& targets, bool is_plain);

}  // namespace dropcast

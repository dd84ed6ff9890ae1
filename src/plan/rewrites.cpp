#include "plan/rewrites.h"

#include "plan/edit.h"

namespace dropcast {

SplitGraph rewrite_for_speed(SplitGraph parts, const Tuning& tuning) {
  for (const auto pass : {fold_batch_norms, fuse_repeats, use_cpu_kernels, reuse_memory}) {
    parts.shared = prune(pass(parts.shared, tuning));
    parts.sampled = prune(pass(parts.sampled, tuning));
  }
  return parts;
}

}  // namespace dropcast

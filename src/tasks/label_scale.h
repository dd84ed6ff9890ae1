#pragma once

#include "tasks/task.h"

namespace dropcast {

/// For a regression's set with labels: a warning if they are plainly on another scale than the
/// means, and else nothing.
std::string doubt_label_scale(const SetArrays& set);

}  // namespace dropcast

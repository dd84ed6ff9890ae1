// The report's figures, each from a summary, and nothing where that lacks what it needs.

#pragma once

#include "tasks/task.h"

namespace dropcast {

/// The task's curves, with the plain pass's.
std::string plot_curves(const Json& summary);
/// The uncertainty of the rows, and what it has to do with their errors.
std::string plot_rows(const Json& summary);
std::string plot_by_samples(const Json& summary);
std::string confusion_table(const Json& summary);

}  // namespace dropcast

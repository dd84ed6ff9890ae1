#include "plan/edit.h"
#include "plan/rewrites.h"

namespace dropcast {
Graph use_cpu_kernels(const Graph& graph, const Tuning& /*tuning*/) { return graph; }
}  // namespace dropcast

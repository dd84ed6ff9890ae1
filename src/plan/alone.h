#pragma once

#include "plan/reading.h"

namespace dropcast {

/// For a model whose structure does not show that rows stay apart: where `several` has the rows of
/// each output, or nothing if a row comes out otherwise in a batch than alone. `alone` reads the
/// same model for one row, or is `several` itself, whose batch is then filled with that row.
///
/// A row that runs alone is right whatever the graph does, so this serves only to refuse.
std::optional<std::vector<Layout>> compare_with_rows_alone(const Reading& several,
                                                           const Reading& alone);

}  // namespace dropcast

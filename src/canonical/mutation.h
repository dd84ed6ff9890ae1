#pragma once

#include "canonical/specialise.h"

namespace dropcast {

/// An equal graph in which no node writes to a value, so that its edges are all of its data flow.
Graph remove_mutation(const SpecialGraph& special);

}  // namespace dropcast

#pragma once

#include "tasks/task.h"

namespace dropcast {

/// Adds the precision, recall and F1 of whole entities, as the CoNLL script and seqeval count them,
/// over the tokens that have a label. It adds nothing unless the classes' names are O, and B-, I-,
/// E- or S- before a type.
void score_entities(const Source& mean, const Source& labels, const std::vector<std::string>& names,
                    Json& metrics);

}  // namespace dropcast

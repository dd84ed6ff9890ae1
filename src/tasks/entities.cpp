#include "tasks/entities.h"

#include <regex>
#include <set>

namespace dropcast {
namespace {

struct EntityTag {
  char prefix = 'O';
  std::string type;
};

/// Its type, its first word and its last.
using Entity = std::tuple<std::string, size_t, size_t>;

std::set<Entity> find_entities(const std::vector<const EntityTag*>& tags) {
  const auto goes_on_at = [&](size_t i) {
    return i > 0 && i < tags.size() && (tags[i - 1]->prefix == 'B' || tags[i - 1]->prefix == 'I') &&
           (tags[i]->prefix == 'I' || tags[i]->prefix == 'E') && tags[i - 1]->type == tags[i]->type;
  };
  std::set<Entity> entities;
  for (size_t i = 0, first = 0; i < tags.size(); ++i) {
    if (!goes_on_at(i)) first = i;
    if (tags[i]->prefix != 'O' && !goes_on_at(i + 1)) entities.emplace(tags[i]->type, first, i);
  }
  return entities;
}

}  // namespace

void score_entities(const Source& mean, const Source& labels, const std::vector<std::string>& names,
                    Json& metrics) {
  static const std::regex form("O|[BIES](-.*)?");
  if (std::ssize(names) != mean.shape().back() ||
      !std::ranges::all_of(names,
                           [](const std::string& name) { return std::regex_match(name, form); }))
    return;
  const auto tags =
      collect(names, [](const std::string& name) { return EntityTag{name[0], name.substr(1)}; });
  double n_right = 0;
  double n_true = 0;
  double n_predicted = 0;
  for_each_chunk(mean, [&](Range rows) {
    const at::Tensor pairs =
        at::stack({labels.read(rows).to(at::kLong), mean.read(rows).argmax(-1)}, -1);
    const auto pair = pairs.accessor<int64_t, 3>();
    for (int64_t row = 0; row < rows.size(); ++row) {
      std::vector<const EntityTag*> truth;
      std::vector<const EntityTag*> guess;
      for (int64_t token = 0; token < pair.size(1); ++token) {
        if (pair[row][token][0] < 0) continue;
        truth.push_back(&tags[pair[row][token][0]]);
        guess.push_back(&tags[pair[row][token][1]]);
      }
      const std::set<Entity> entities = find_entities(truth);
      n_true += static_cast<double>(entities.size());
      for (const Entity& entity : find_entities(guess)) {
        ++n_predicted;
        n_right += entities.contains(entity) ? 1 : 0;
      }
    }
  });
  Json all = {{"entity_f1", 2 * n_right / std::max(n_true + n_predicted, 1.0)},
              {"entity_precision", n_right / std::max(n_predicted, 1.0)},
              {"entity_recall", n_right / std::max(n_true, 1.0)}};
  all.update(metrics);
  metrics = all;
}

}  // namespace dropcast

#include "sites/hand_masks.h"

#include "model/edit.h"

namespace dropcast {

std::string describe_hand_mask(const Graph& graph, const Node& node, int64_t n_rows) {
  const Links links(graph);
  const Node* mask = &node;
  while (const Node* next = links.only_user(mask->output(), {"to", "reshape"})) mask = next;
  const std::vector<const Node*>& users = links.users(mask->output());
  // One mask for the steps of a loop is locked too.
  if (users.size() > 1) return "locked";
  Shape shape = graph.type(*mask).shape;
  const Type& masked = graph.type(users.empty() ? *mask : *users[0]);
  if (graph.type(*mask).numel() == masked.numel()) return "element";
  if (graph.type(*mask).numel() <= n_rows) return "stochastic depth";
  shape.insert(shape.begin(), std::max<int64_t>(masked.rank() - std::ssize(shape), 0), 1);
  while (shape.back() == 1) shape.pop_back();
  return std::equal(shape.begin() + 1, shape.end(), masked.shape.begin() + 1) &&
                 std::ssize(shape) < masked.rank()
             ? "channel"
             : "locked";
}

}  // namespace dropcast

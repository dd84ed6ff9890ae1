#include "sites/preprocess.h"

#include "model/edit.h"
#include "random/augment.h"
#include "sites/draw.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Transforms are numbered from here, so that they change no other site's masks.
constexpr uint32_t kFirstTransformSite = 1U << 30;

Node origin(const std::string& name) { return {nullptr, {}, {}, name, {}}; }

Operand append_draws(Graph& graph, const Transform& transform, uint32_t index,
                     const Operand& images) {
  static const OpPtr blank =
      value_op("blank", {"rows", "width"}, [](const Stack& args, const Node&, const Tile&) {
        const at::Tensor& rows = args[0].toTensor();
        return at::zeros({rows.size(0), args[1].toInt()}, rows.options().dtype(at::kFloat));
      });
  Site site{"augment." + transform.name(),
            transform.n_draws() == 0 ? SiteKind::kNormal : SiteKind::kUniform,
            0,
            {kFirstTransformSite + index, {}}};
  site.is_augmentation = true;
  site.true_kind = "augmentation";
  const Node name = origin(site.name);
  if (transform.n_draws() == 0) return append_site(graph, name, site, images);
  return append_site(graph, name, site,
                     graph.append(name, blank, {images, number(transform.n_draws())}));
}

Operand append_normalisation(Graph& graph, const Operand& rows, const at::Tensor& example,
                             const AugmentSettings& settings) {
  const int64_t n_given = std::ssize(settings.means);
  if (n_given == 0) return rows;
  if (!example.is_floating_point() ||
      (n_given != 1 && (example.dim() < 2 || example.size(1) != n_given))) {
    refuse("--normalize gives {} means, but the input has {} rows of {}", n_given,
           dtype_text(example.scalar_type()), shape_text(example.sizes().slice(1)));
  }
  const auto weight = [&](const std::vector<double>& numbers) {
    const Shape shape = with_rows(n_given, Shape(std::max<int64_t>(example.dim() - 2, 0), 1));
    return add_weight(graph, "normalize", at::tensor(numbers).view(shape).to(example.options()));
  };
  const Operand centred =
      graph.append(origin("normalize"), aten_op("sub.Tensor"), {rows, weight(settings.means)});
  return graph.append(origin("normalize"), aten_op("div.Tensor"),
                      {centred, weight(settings.deviations)});
}

Transform transform_of(const c10::IValue& spec) { return Transform(spec.toStringRef()); }

c10::IValue apply_transform(const Stack& args, const Node& /*node*/, const Tile& tile) {
  return tile.is_plain ? args[0]
                       : transform_of(args[2]).apply(args[0].toTensor(), args[1].toTensor());
}

c10::IValue undo_transform(const Stack& args, const Node& /*node*/, const Tile& tile) {
  const Shape size = args[3].toIntVector();
  TORCH_CHECK(args[0].toTensor().dim() == std::ssize(size) + 2,
              "the output is not a map of the input");
  return tile.is_plain ? args[0]
                       : transform_of(args[2]).undo(args[0].toTensor(), args[1].toTensor(), size);
}

/// The transforms that move pixels, each as its text and its draws.
using Moves = std::vector<std::pair<std::string, Operand>>;

ValueId append_undoing(Graph& graph, Operand maps, const Moves& moves, const at::Tensor& example) {
  static const OpPtr undo =
      value_op("undo", {"maps", "draws", "transform", "size"}, undo_transform);
  for (size_t i = moves.size(); i-- > 0;) {
    maps = graph.append(origin("undo"), undo,
                        {maps, moves[i].second, number(moves[i].first),
                         to_operand(example.sizes().slice(2).vec())});
  }
  return maps.value;
}

}  // namespace

Model preprocess(Model model, const at::Tensor& example, const AugmentSettings& settings,
                 bool undoes_geometry) {
  if (settings.transforms.empty() && settings.means.empty()) return model;
  static const OpPtr apply = value_op("augment", {"images", "draws", "transform"}, apply_transform);
  Graph& graph = model.graph;
  std::vector<Node> body = std::exchange(graph.nodes, {});
  Operand images = Operand::of(graph.inputs[0]);
  Moves moves;
  for (uint32_t i = 0; i < settings.transforms.size(); ++i) {
    const Transform transform(settings.transforms[i]);
    transform.check_rows(example);
    const Operand draws = append_draws(graph, transform, i, Operand::of(graph.inputs[0]));
    images = graph.append(origin(transform.name()), apply,
                          {images, draws, number(settings.transforms[i])});
    if (undoes_geometry && transform.moves_pixels())
      moves.emplace_back(settings.transforms[i], draws);
  }
  // The model may write to its input.
  const Operand prepared = append_normalisation(
      graph, graph.append(origin("copy"), aten_op("clone"), {images}), example, settings);
  for (Node& node : body) {
    substitute(node, {{graph.inputs[0], prepared}});
    graph.nodes.push_back(std::move(node));
  }
  std::ranges::replace(graph.outputs, graph.inputs[0], prepared.value);
  if (!moves.empty()) {
    const Operand first =
        graph.append(origin("seen"), aten_op("narrow"),
                     {Operand::of(graph.outputs[0]), number(1), number(0), number(1)});
    const Operand ones = graph.append(origin("seen"), aten_op("ones_like"), {first});
    graph.outputs.push_back(ones.value);
    for (ValueId& output : graph.outputs)
      output = append_undoing(graph, Operand::of(output), moves, example);
    model.output_names.push_back(kSeenOutput);
  }
  if (settings.saves_inputs) {
    graph.outputs.push_back(images.value);
    model.output_names.push_back(kAugmentedOutput);
  }
  return model;
}

}  // namespace dropcast

#include "job/feed.h"

#include "job/agreement.h"
#include "random/augment.h"

namespace dropcast {
namespace {

constexpr int64_t kExampleRows = 3;

Json describe_rows(const Dataset& dataset, const ModelFile& model) {
  const auto describe = [](const SetInfo& set) {
    return Json::array({set.prefix, set.n_rows, set.has_labels});
  };
  return {{"sets", collect(dataset.sets(), describe)},
          {"inputs", collect(dataset.main().places(),
                             [&](int64_t place) { return model.inputs()[place].name; })}};
}

}  // namespace

Feed::Feed(const World& world, const RowGroup& group, const Settings& settings,
           const Caller& caller, const ModelFile* first_member)
    : is_on_rank_0_alone(caller.feeds_rows || settings.cases.are_cases) {
  Json own;
  Batch own_examples;
  world.together([&] {
    if (is_on_rank_0_alone ? !world.is_root() : !group.is_led_here()) return;
    dataset.emplace(settings, ModelInputs::of(*first_member), caller.sources);
    if (!settings.cases.are_cases)
      own_examples = dataset->read(0, {0, std::min(kExampleRows, dataset->main().n_rows())});
    if (world.is_root() && !settings.data.texts.empty())
      names.texts = std::make_shared<TextRecords>(settings.data.texts, caller.sources,
                                                  dataset->main().n_file_rows());
    own = describe_rows(*dataset, *first_member);
  });
  const Json first = broadcast_json(world, own);
  for (const Json& set : first["sets"]) sets.push_back({set[0], set[1], set[2]});
  input_names = first["inputs"];
  examples = Batch::of(broadcast_with_shapes(world.all(), own_examples.tensors()));
  world.together([&] {
    if (dataset &&
        (own != first || !std::ranges::equal(own_examples.inputs, examples.inputs, at::equal)))
      refuse("the input differs from that of rank 0. Every node must see the same files");
  });
}

void Feed::prepare(const World& world, const Settings& settings, const Task& task) {
  world.together([&] {
    if (!dataset) return;
    names.classes = read_class_names(settings.task);
    names.rows = std::bind_front(&Inputs::row_names, &dataset->main());
    if (names.classes.empty()) names.classes = dataset->main().class_names();
    if (settings.cases.are_cases) return;
    if (const Source* targets = dataset->main().targets())
      for_each_chunk(*targets,
                     [&](Range rows) { task.check_targets(targets->read(rows), rows.begin); });
    task.check_rows(dataset->main().n_rows());
    if (task.has_one_label()) dataset->check_class_folders(task.n_judged());
    dataset->check_labels(std::bind_front(&Task::check_labels, &task));
    for (const std::string& spec : settings.augment.transforms) {
      if (Transform(spec).needs_unit_range()) dataset->require_unit_range("--augment " + spec);
    }
    examples = dataset->read(0, {0, examples.row_ids.numel()});
  });
  examples = Batch::of(broadcast_with_shapes(world.all(), examples.tensors()));
}

}  // namespace dropcast

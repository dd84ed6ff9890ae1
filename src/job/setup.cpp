#include "job/setup.h"

#include <ATen/Parallel.h>
#include <unistd.h>

#include "job/precision.h"
#include "job/settings.h"
#include "random/augment.h"
#include "sampler/self_check.h"
#include "support/errors.h"

namespace dropcast {
namespace {

constexpr int64_t kExampleRows = 3;

/// The first entry in which two JSON objects differ, as "samples: 30, not 20".
std::string first_difference(const Json& expected, const Json& actual) {
  for (const auto& [key, value] : expected.items()) {
    const Json other = actual.value(key, Json());
    if (value != other) return fmt::format("{} ({}, not {})", key, other.dump(), value.dump());
  }
  return {};
}

bool tallies_blocks(const Settings& settings) {
  return settings.sampler == "stratified" && settings.samples >= kLeastBlocks * settings.block_size;
}

/// On the CPU, loading would not fail: the system would kill the process.
void check_model_fits(const std::filesystem::path& model, const Placement& placement,
                      int n_local_ranks) {
  const auto n_bytes = static_cast<double>(File::read(model, "model").size());
  const auto available = static_cast<double>(
      placement.gpu ? placement.gpu->total_bytes
                    : ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE) / n_local_ranks);
  if (n_bytes <= available) return;
  refuse(
      "the model {} is too large for the device: every rank holds all of its {:.1f} GB, and {} has "
      "{:.1f} GB for one",
      model.string(), n_bytes / 1e9, placement.gpu ? placement.gpu->name : placement.host,
      available / 1e9);
}

Settings checked(const World& world, Settings settings) {
  world.together([&] { check_settings(settings); });
  return settings;
}

}  // namespace

Setup::Setup(const World& ranks, Settings given)
    : world(ranks),
      settings(checked(world, std::move(given))),
      grid(Grid::of(world.size(), settings.samples, settings.split == "rows",
                    tallies_blocks(settings) ? settings.block_size : 1)),
      group(world.all().split(grid.row_group(world.rank()))) {
  check_agreement("options", json_text(shared_settings(settings)));
  placements = place_ranks(world, settings);
  device = placements[world.rank()].device();
  std::unique_ptr<ModelFile> file;
  std::string model_digest;
  world.together([&] {
    use_device();
    at::set_num_threads(placements[world.rank()].n_threads);
    use_precision(settings.precision, placements[world.rank()].gpu);
    if (world.is_root()) folder = std::make_unique<Folder>(settings);
  });
  world.together([&] {
    check_model_fits(settings.model, placements[world.rank()], world.node().size());
    auto digest = std::async(std::launch::async,
                             [this] { return File::read(settings.model, "model").digest(); });
    file = open_model(settings.model, device);
    model_digest = digest.get();
    if (!is_leader()) return;
    dataset.emplace(settings, *file);
    examples = dataset->read({0, std::min(kExampleRows, dataset->main().n_rows())});
  });
  model_format = file->format();
  check_agreement("model file", Json{{"content", model_digest}}.dump());
  transport = choose_transport(world, group, placements, settings, transport_note);

  const Tensors shared = broadcast_with_shapes(
      world.all(), {dataset ? at::tensor(dataset->main().places()) : at::Tensor(),
                    dataset ? at::tensor(dataset->n_rows()) : at::Tensor()});
  rows = {0, shared[1].item<int64_t>()};
  const Batch own_examples =
      std::exchange(examples, Batch::of(broadcast_with_shapes(world.all(), examples.tensors())));
  world.together([&] {
    if (dataset && (dataset->n_rows() != rows.end ||
                    !std::ranges::equal(own_examples.inputs, examples.inputs, at::equal))) {
      refuse("the input differs from that of rank 0. Every node must see the same files");
    }
    const auto* places = shared[0].const_data_ptr<int64_t>();
    make_model_and_task(*file, {places, places + shared[0].numel()});
  });
  examples = Batch::of(broadcast_with_shapes(world.all(), examples.tensors()));
  file.reset();
  find_start(model_digest);
  // A resumed run goes on without the rewrites that the audit has turned off.
  const Json before = Json::parse(
      world.all().broadcast(json_text(folder ? folder->previous_mismatches() : Json::array())));
  mismatches = before.get<std::vector<std::string>>();
  if (is_finished) return;
  choose_kernels();
  plan_with(settings.no_rewrites ? Rewrites::kNone
                                 : static_cast<Rewrites>(std::min<size_t>(mismatches.size(), 2)));
}

int Setup::n_workers() const {
  const int n_threads = placements[world.rank()].n_threads;
  if (dataset && dataset->main().needs_decoding())
    return settings.workers.value_or(std::min(n_threads, 16));
  const bool is_parallel = dataset && !device.is_cpu() && !dataset->main().is_sequential();
  return settings.workers.value_or(is_parallel ? std::min(n_threads, 8) : 1);
}

void Setup::use_device() const {
  if (!device.is_cpu()) use_gpu(device);
}

bool Setup::scores_plain_pass() const {
  return settings.data.has_labels() && std::ranges::any_of(model.sites, &Site::is_on) &&
         model.has_plain_pass() && !task->scored_arrays().empty();
}

void Setup::check_agreement(const std::string& what, const std::string& text) const {
  const std::string first = world.all().broadcast(text);
  world.together([&] {
    if (text == first) return;
    refuse("this rank differs from rank 0 in its {}: {}. Every rank must get the same", what,
           first_difference(Json::parse(first), Json::parse(text)));
  });
}

void Setup::make_model_and_task(const ModelFile& file, const Shape& places) {
  Tensors by_place(file.inputs().size());
  for (size_t i = 0; i < places.size(); ++i) by_place[places[i]] = examples.inputs[i].to(device);
  model = analyse(
      file, by_place,
      {settings.sites, settings.output, settings.augment, settings.task.name == "segmentation"});
  check_sites(model.sites, model.mode, settings.sites);
  task = make_task(settings, model);
  if (const auto scores = task->scores();
      !settings.task.rank_by.empty() && std::ranges::count(scores, settings.task.rank_by) == 0) {
    refuse("--rank-by {} is not a score of this task. It has: {}", settings.task.rank_by,
           fmt::join(scores, ", "));
  }
  if (dataset) prepare_dataset();
  check_masks(device);
}

void Setup::prepare_dataset() {
  task->check_rows(dataset->main().n_rows());
  dataset->check_labels(std::bind_front(&Task::check_labels, task.get()));
  for (const std::string& spec : settings.augment.transforms) {
    if (Transform(spec).needs_unit_range()) dataset->require_unit_range("--augment " + spec);
  }
  examples = dataset->read({0, examples.row_ids.numel()});
  names = {read_class_names(settings.task.class_names),
           std::bind_front(&Inputs::row_names, &dataset->main())};
  // An input's folders are its classes only if they are its labels too.
  if (names.classes.empty() && std::filesystem::is_directory(settings.data.labels))
    names.classes = dataset->main().class_names();
}

void Setup::describe_statistics() {
  std::vector<ModelOutput> all = model.outputs;
  part_task_.reset();
  if (plan.parts.divides_rows()) {
    all[0].row_shape[0] = plan.parts.length;
    Analysis of_part = model;
    of_part.outputs = all;
    part_task_ = make_task(settings, of_part);
  }
  all.insert(all.end(), model.added_outputs.begin(), model.added_outputs.end());
  const Tensors outputs = collect(all, [](const ModelOutput& output) {
    return at::ones(with_rows(1, with_rows(1, output.row_shape)), output.dtype);
  });
  example_features = part_task().features(outputs, take_rows(examples.labels, {0, 1}));
  stopping = {settings.block_size,      settings.tolerance,
              task->n_judged(),         task->judges_probabilities(),
              tallies_blocks(settings), collect(model.sites, &Site::rate)};
}

void Setup::check_resumable() const {
  Json before = folder->previous().at("identity");
  // Images that the run has not reached may change, as a damaged one must.
  const auto is_same = [&](const char* key) {
    return before.value(key, Json()) == identity.get().at(key);
  };
  if (!folder->is_finished() && is_same("input but for images") &&
      folder->previous().value("images_done", Json()) ==
          dataset->images_digest(folder->n_rows_done()))
    before.erase("input");
  if (!before.contains("keep")) before["keep"] = Json::array();
  for (const std::string file : {"model", "input", "linked input", "list of class names"}) {
    if (!before.contains(file) || before.at(file) == identity.get().at(file)) continue;
    refuse(
        "can't resume {}: the {} has changed since that run began. Use the same files, or "
        "--overwrite to start again",
        settings.out.string(), file);
  }
  // All sites are wanted either way. A file saved in eval mode needs it said.
  if (before.at("sites").empty() && identity.get().at("sites") == Json{"*"}) before.erase("sites");
  // A run in float32, as all were by default in release 0.1, stays so under auto.
  if (before.at("precision") == "fp32" && settings.precision == "auto") before.erase("precision");
  if (const std::string changed = first_difference(before, identity.get()); !changed.empty()) {
    refuse(
        "can't resume {}: the setting {} has changed since that run began. Use the same "
        "settings, or --overwrite to start again",
        settings.out.string(), changed);
  }
}

void Setup::find_start(const std::string& model_digest) {
  world.together([&] {
    if (!world.is_root()) return;
    identity = std::async(std::launch::async, [this, model_digest] {
      const Digests digests = dataset->digests();
      Json result = {
          {"model", model_digest},
          {"input", digests.named},
          {"input but for images", digests.but_for_images},
          {"linked input", digests.linked},
          {"list of class names", digest_of(fmt::to_string(fmt::join(names.classes, "\n")))}};
      if (!settings.task.questions.empty())
        result["questions"] = File::read(settings.task.questions, "questions").digest();
      result.update(result_settings(settings));
      return Json::parse(json_text(result));
    });
    if (!folder->previous().is_null()) check_resumable();
  });
  is_finished = world.all().max(folder && folder->is_finished() ? 1 : 0) == 1;
  rows.begin = world.all().max(folder ? folder->n_rows_done() : 0);
}

}  // namespace dropcast

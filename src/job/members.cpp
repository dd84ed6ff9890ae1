#include "job/members.h"

#include <unistd.h>

#include <future>

#include "job/agreement.h"
#include "options/option.h"
#include "random/philox.h"

namespace dropcast {

// NOLINTNEXTLINE(misc-use-internal-linkage): it is found by its argument's namespace.
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(MemberFacts, digest, description, layout, rates, runs_alone,
                                   n_sites, has_half_precision, has_plain_pass)

namespace {

/// On the CPU, loading would not fail: the system would kill the process.
void check_model_fits(const std::filesystem::path& model, double n_bytes, const Cluster& cluster) {
  const Placement& placement = cluster.placement();
  const auto available =
      static_cast<double>(placement.gpu ? placement.gpu->total_bytes
                                        : ::sysconf(_SC_PHYS_PAGES) * ::sysconf(_SC_PAGESIZE) /
                                              cluster.world().node().size());
  if (n_bytes <= available) return;
  refuse(
      "the model {} is too large for the device: a rank would hold {:.1f} GB of weights, and {} "
      "has {:.1f} GB for one",
      model.string(), n_bytes / 1e9, placement.gpu ? placement.gpu->name : placement.host,
      available / 1e9);
}

OpenedModel open_file(const std::filesystem::path& path, at::Device device) {
  auto digest = std::async(std::launch::async, [&] { return File::read(path, "model").digest(); });
  std::shared_ptr<const ModelFile> file = open_model(path, device);
  return {file, digest.get()};
}

Json describe_sites(std::vector<Site> sites) {
  std::erase_if(sites, [](const Site& site) { return !site.is_on(); });
  return collect(sites, [](const Site& site) {
    return Json{{"name", site.name},
                {"class", site.module_type},
                {"kind", site.kind_text()},
                {"rate", site.is_dropout() ? Json(site.rate) : Json()},
                {"number", site.stream.site}};
  });
}

}  // namespace

MemberFiles open_members(const Cluster& cluster, const Settings& settings, const Grid& grid,
                         const Caller& caller) {
  const std::vector<std::filesystem::path> paths = models_of(settings);
  const Range own = grid.members(cluster.world().rank());
  MemberFiles files;
  for (int64_t member = 0; member < std::ssize(paths); ++member) {
    if (!caller.models.contains(paths[member])) continue;
    OpenedModel opened = caller.models.at(paths[member])(member >= own.begin && member < own.end);
    if (opened.file) files[member] = std::move(opened);
  }
  cluster.world().together([&] {
    double n_bytes = 0;
    for (int64_t member = own.begin; member < own.end; ++member) {
      if (files.contains(member)) continue;
      n_bytes += static_cast<double>(File::read(paths[member], "model").size());
      check_model_fits(paths[member], n_bytes, cluster);
      files[member] = open_file(paths[member], cluster.device());
    }
  });
  return files;
}

void for_member(const Settings& settings, int64_t member, const std::function<void()>& work) {
  try {
    work();
  } catch (const InputError& error) {
    if (settings.more_models.empty()) throw;
    refuse("member {}, {}: {}", member, models_of(settings)[member].string(), error.what());
  }
}

uint64_t seed_of_member(uint64_t seed, int64_t member) {
  if (member == 0) return seed;
  const Words words = philox({0, static_cast<uint32_t>(member), 0, 0},
                             {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)});
  return uint64_t{words.w1} << 32 | words.w0;
}

Shape match_inputs(const ModelFile& member, const std::vector<std::string>& names,
                   const Tensors& rows) {
  const std::vector<InputSpec>& specs = member.inputs();
  Shape places(specs.size(), -1);
  for (int64_t i = 0; i < std::ssize(names); ++i) {
    auto spec = std::ranges::find(specs, names[i], &InputSpec::name);
    if (spec == specs.end() && names.size() == 1) spec = specs.begin();
    if (spec == specs.end()) refuse("it has no input {}, which the first member takes", names[i]);
    const at::ScalarType dtype = spec->dtype.value_or(
        rows[i].is_floating_point() ? member.float_type() : rows[i].scalar_type());
    if (!fits(rows[i].sizes().slice(1), *spec) || dtype != rows[i].scalar_type()) {
      refuse("its input {} takes {} rows of shape {}, and the first member {} rows of {}",
             spec->name, dtype_text(dtype), shape_text(spec->row_shape()),
             dtype_text(rows[i].scalar_type()), shape_text(rows[i].sizes().slice(1)));
    }
    places[spec - specs.begin()] = i;
  }
  for (size_t i = 0; i < specs.size(); ++i) {
    if (places[i] < 0 && !specs[i].is_optional)
      refuse("it needs the input {}, which the first member does not take", specs[i].name);
  }
  return places;
}

MemberFacts MemberFacts::of(const OpenedModel& opened, const Analysis& model, const Task& task) {
  const auto describe_kept = [](const KeptModule& kept) {
    return Json{{"module", kept.name}, {"why", kept.why}};
  };
  return {opened.digest,
          {{"model_format", opened.file->format()},
           {"sites", describe_sites(model.sites)},
           {"frozen_norms", model.frozen_norms},
           {"kept_in_eval", collect(model.kept_in_eval, describe_kept)}},
          {{"samples", task.samples()},
           {"one_label", task.has_one_label()},
           {"padding", model.tokens.padding.has_value()},
           {"vocabulary", task.n_words()}},
          collect(model.sites, &Site::rate),
          model.runs_alone,
          std::ranges::count_if(model.sites, &Site::is_on),
          model.has_half_precision,
          model.has_plain_pass()};
}

std::vector<MemberFacts> share_facts(const World& world, const Settings& settings, const Grid& grid,
                                     const std::map<int64_t, MemberFacts>& own) {
  std::map<int64_t, MemberFacts> all;
  for (const Json& theirs : gather_json(world, own))
    all.merge(theirs.get<std::map<int64_t, MemberFacts>>());
  world.together([&] {
    for (const auto& [member, facts] : own) {
      for_member(settings, member, [&] {
        if (facts.digest != all[member].digest) {
          refuse(
              "this rank differs from rank {} in its model file: content. Every rank must get the "
              "same",
              grid.holders(member).begin);
        }
        if (all[member].layout == all[0].layout) return;
        refuse("its outputs differ from the first member's, so they can't be pooled: {}",
               first_difference(all[0].layout, all[member].layout));
      });
    }
  });
  return collect(all, [](const auto& entry) { return entry.second; });
}

}  // namespace dropcast

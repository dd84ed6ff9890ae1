#include "cli/remote_models.h"

#include <boost/interprocess/streams/bufferstream.hpp>

#include "support/file.h"

namespace dropcast {

std::map<std::string, Caller::OpenModel> RemoteModels::for_job(const Cluster& cluster,
                                                               const nlohmann::json& request) {
  const auto keys = request.at("kept_models").get<std::set<std::string>>();
  std::erase_if(kept_, [&](const auto& entry) { return !keys.contains(entry.first); });
  std::map<std::string, Caller::OpenModel> models;
  for (const auto& [name, model] : request.at("models").items())
    models[name] = std::bind_front(&RemoteModels::open, this, std::cref(cluster), name, model);
  return models;
}

Message RemoteModels::fetch(const World& world, const char* what, const std::string& name) const {
  Message reply;
  world.together([&] {
    if (python_ != nullptr) reply = python_->ask({{{"ask", what}, {"model", name}}, {}});
  });
  return {nlohmann::json::parse(world.all().broadcast(reply.fields.dump())),
          broadcast_with_shapes(world.all(), std::move(reply.tensors))};
}

OpenedModel RemoteModels::open(const Cluster& cluster, const std::string& name,
                               const nlohmann::json& model, bool is_wanted) {
  const World& world = cluster.world();
  const std::string key = model.at("key");
  const bool is_missing = is_wanted && !kept_.contains(key);
  if (world.all().max(is_missing ? 1 : 0) == 1) {
    const at::Tensor archive = fetch(world, "archive", name).tensors.at(0);
    const std::string_view bytes(static_cast<const char*>(archive.const_data_ptr()),
                                 archive.nbytes());
    world.together([&] {
      if (!is_missing) return;
      boost::interprocess::ibufferstream content(bytes.data(), bytes.size());
      kept_[key] = {open_model(content, cluster.device()), digest_of(bytes)};
    });
  }
  const Message weights = fetch(world, "weights", name);
  world.together([&] {
    if (!is_wanted || weights.tensors.empty()) return;
    kept_[key].file = kept_[key].file->with_weights(weights.fields.at("names"), weights.tensors);
  });
  if (!is_wanted) return {};
  return {kept_[key].file, model.value("digest", kept_[key].digest)};
}

}  // namespace dropcast

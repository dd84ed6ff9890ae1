// Python sends a request. Until the reply, which has "exit_code", rank 0 may ask it for rows and
// models, and send it text to show.

#include "cli/serve.h"

#include <iostream>

#include "cases/case.h"
#include "cli/command.h"
#include "cli/remote_models.h"
#include "data/formats.h"
#include "data/remote_source.h"
#include "gpu/fence.h"
#include "job/job.h"
#include "options/checks.h"
#include "support/errors.h"

namespace dropcast {
namespace {

namespace fs = std::filesystem;
using Request = nlohmann::json;

/// Rank 0's tie to Python, with a folder for results that are not to be kept. Whatever the job is
/// doing, the folder and the process go soon after Python does.
class Client {
 public:
  Client(const std::string& host, const std::string& port, const std::string& secret,
         std::atomic<bool>& wants_to_stop)
      : connection_(host, port), scratch_(make_scratch()) {
    watcher_ = std::jthread([this, &wants_to_stop](const std::stop_token& stop) {
      while (!stop.stop_requested() && !connection_.has_hung_up(200)) continue;
      wants_to_stop = true;
      for (int i = 0; i < 200 && !stop.stop_requested(); ++i)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      remove_scratch();
      if (!stop.stop_requested()) std::_Exit(kExitFailure);
    });
    send({{{"secret", secret}, {"scratch", scratch_}}, {}});
  }

  Connection& connection() { return connection_; }
  fs::path results() const { return scratch_ / "results"; }

  /// Gives null once Python has gone.
  Request next_request() {
    try {
      return connection_.receive().fields;
    } catch (const HungUp&) {
      return {};
    }
  }

  /// If Python has gone, that shows at the next request.
  void send(const Message& message) {
    try {
      connection_.send(message);
    } catch (const HungUp&) {
      return;
    }
  }

  /// For a Python that may run on another node.
  void send_results() {
    constexpr int64_t kPieceBytes = 4 << 20;
    for (const fs::path& path :
         std::vector<fs::path>(fs::recursive_directory_iterator(results()), {})) {
      if (fs::is_directory(path)) continue;
      const File file = File::read(path, "result");
      for (int64_t offset = 0; offset < file.size(); offset += kPieceBytes) {
        const at::Tensor piece =
            at::empty({std::min(kPieceBytes, file.size() - offset)}, at::kByte);
        file.read_at(offset, piece.data_ptr(), piece.numel());
        send({{{"file", path.lexically_relative(results())}}, {piece}});
      }
    }
    fs::remove_all(results());
  }

 private:
  static fs::path make_scratch() {
    std::string name = fs::temp_directory_path() / "dropcast-XXXXXX";
    if (::mkdtemp(name.data()) == nullptr) fail("can't make the folder {}", name);
    return name;
  }

  void remove_scratch() const {
    std::error_code ignored;
    fs::remove_all(scratch_, ignored);
  }

  Connection connection_;
  fs::path scratch_;
  std::jthread watcher_;
};

Message describe_inputs(const Request& request) {
  const auto file = open_model(request.at("arguments").at(0).get<std::string>(), at::kCPU);
  return {{{"names", collect(file->inputs(), &InputSpec::name)},
           {"is_optional", collect(file->inputs(), &InputSpec::is_optional)}},
          {}};
}

/// The first rows of some files, for a module that is still to be exported.
Message read_first_rows(const Request& request) {
  Settings settings = parse_command(request.at("arguments")).settings;
  check_values(settings);
  settings.cases.are_cases = takes_cases(settings);
  ModelInputs model;
  for (const NamedPath& input : settings.data.inputs) {
    model.specs.push_back({input.name});
    if (!request.at("is_grey")) continue;
    model.specs.back().row_axes = {{1, 1}, {}, {}};
    if (holds_volumes(input.path) && settings.cases.window.size() != 2)
      model.specs.back().row_axes->emplace_back();
  }
  const Inputs inputs(settings.data, settings, model);
  return {{{"has_images", inputs.has_images()}, {"are_cases", inputs.are_cases()}},
          first_rows_of(inputs, settings, model.specs[0], 2)};
}

class Server {
 public:
  Server(const Group& ranks, Client* client, std::atomic<bool>& wants_to_stop)
      : ranks_(ranks),
        client_(client),
        wants_to_stop_(wants_to_stop),
        models_(client == nullptr ? nullptr : &client->connection()) {}

  /// Returns false if the ranks can't serve another.
  bool answer(const Request& request) {
    Message reply{{{"exit_code", 0}}, {}};
    try {
      if (request.at("do") == "run") {
        if (!run(request))
          reply.fields = {{"exit_code", kExitResumable}, {"message", "dropcast was stopped"}};
      } else if (client_ != nullptr) {
        reply = request["do"] == "inputs" ? describe_inputs(request) : read_first_rows(request);
        reply.fields["exit_code"] = 0;
      }
    } catch (const std::exception&) {
      const Failure failure = Failure::current();
      reply.fields = {{"exit_code", failure.exit_code}, {"message", failure.message}};
    }
    const bool is_last = ranks_.max(wants_to_stop_ || !is_device_sound() ? 1 : 0) == 1;
    reply.fields["is_last"] = is_last;
    if (client_ != nullptr) client_->send(reply);
    return !is_last;
  }

 private:
  bool run(const Request& request) {
    Settings settings = parse_command(request.at("arguments")).settings;
    Caller caller{wants_to_stop_};
    caller.is_scratch = request.at("is_scratch");
    if (caller.is_scratch) settings.out = request.at("scratch").get<std::string>();
    set_syncing(!caller.is_scratch);
    check_settings(settings);
    Cluster& cluster = cluster_for(settings);
    caller.models = models_.for_job(cluster, request);
    caller.feeds_rows = !request.at("sources").empty();
    world_->together([&] {
      if (client_ == nullptr) return;
      for (const auto& [name, description] : request["sources"].items())
        caller.sources[name] = open_remote(client_->connection(), name, description);
      caller.console = {[this](const std::string& text) { client_->send({{{"say", text}}, {}}); },
                        request.at("is_terminal")};
    });
    if (!run_job(cluster, settings, caller)) return false;
    if (client_ != nullptr && request.at("wants_files")) client_->send_results();
    return true;
  }

  Cluster& cluster_for(const Settings& settings) {
    const Request wanted = {settings.device, settings.devices, settings.threads, settings.transport,
                            settings.timeout_s};
    if (cluster_ && wanted == cluster_settings_) return *cluster_;
    models_.clear();
    cluster_.reset();
    world_ = std::make_unique<World>(ranks_.communicator(), settings.timeout_s);
    cluster_ = std::make_unique<Cluster>(*world_, settings);
    cluster_settings_ = wanted;
    return *cluster_;
  }

  /// A failed assertion on a GPU leaves the process without it.
  bool is_device_sound() const {
    try {
      if (cluster_) Fence(cluster_->device()).wait();
      return true;
    } catch (const std::exception&) {
      return false;
    }
  }

  const Group& ranks_;
  Client* client_;
  std::atomic<bool>& wants_to_stop_;
  std::unique_ptr<World> world_;
  std::unique_ptr<Cluster> cluster_;
  Request cluster_settings_;
  RemoteModels models_;
};

}  // namespace

void serve(const Group& ranks, std::atomic<bool>& wants_to_stop) {
  std::unique_ptr<Client> client;
  std::string failure;
  try {
    std::string host;
    std::string port;
    std::string secret;
    if (ranks.rank() == 0 && std::cin >> host >> port >> secret)
      client = std::make_unique<Client>(host, port, secret, wants_to_stop);
    if (ranks.rank() == 0 && !client) refuse("serve is what the Python package starts");
  } catch (const std::exception&) {
    failure = Failure::current().serialise();
  }
  if (failure = ranks.broadcast(failure); !failure.empty()) Failure::parse(failure).raise();
  Server server(ranks, client.get(), wants_to_stop);
  for (;;) {
    Request request = client ? client->next_request() : Request();
    if (!request.is_null()) request["scratch"] = client->results();
    request = Request::parse(ranks.broadcast(request.dump()));
    if (request.is_null()) return;
    // A path need not be UTF-8, so it comes as numbers.
    for (Request& word : request["arguments"]) {
      const auto bytes = word.get<std::vector<uint8_t>>();
      word = std::string(bytes.begin(), bytes.end());
    }
    if (!server.answer(request)) return;
  }
}

}  // namespace dropcast

#include "job/identity.h"

#include "job/agreement.h"
#include "options/option.h"

namespace dropcast {
namespace {

/// Brings what an earlier release has stored up to date, and drops what need not match.
Json comparable_identity(Json before, const Json& now) {
  // Release 0.1 read tables without this option, which its runs may now need.
  if (!before.contains("decimal")) before["decimal"] = now.at("decimal");
  for (const Json defaults = settings_json({}, Option::Scope::kResults);
       const auto& [key, value] : defaults.items())
    before.emplace(key, Json(value));
  // All sites are wanted either way. A file saved in eval mode needs it said.
  if (before.at("sites").empty() && now.at("sites") == Json{"*"}) before.erase("sites");
  // A run in float32, as all were by default in release 0.1, stays so under auto.
  if (before.at("precision") == "fp32" && now.at("precision") == "auto") before.erase("precision");
  return before;
}

}  // namespace

Identity::Identity(const Settings& settings, const Feed& feed,
                   const std::vector<MemberFacts>& members, bool is_scratch)
    : settings_(settings),
      feed_(feed),
      dataset_(feed.dataset.value()),
      is_scratch_(is_scratch),
      json_(std::async(is_scratch ? std::launch::deferred : std::launch::async, &Identity::make,
                       this,
                       fmt::to_string(fmt::join(collect(members, &MemberFacts::digest), " ")))) {}

Json Identity::make(const std::string& model_digest) const {
  Json result = Json::object();
  if (!is_scratch_) {
    const Digests digests = dataset_.digests();
    result = {
        {"model", model_digest},
        {"input", digests.named},
        {"input but for images", digests.but_for_images},
        {"linked input", digests.linked},
        {"list of class names", digest_of(fmt::to_string(fmt::join(feed_.names.classes, "\n")))}};
  }
  if (!settings_.task.questions.empty())
    result["questions"] = File::read(settings_.task.questions, "questions").digest();
  result.update(settings_json(settings_, Option::Scope::kResults));
  return Json::parse(json_text(result));
}

void Identity::add_to(Json& record, int64_t n_positions) const {
  record["identity"] = json();
  if (!is_scratch_ && count_rows(feed_.sets) != kOpenEnded)
    record["images_done"] = dataset_.rows_digest(n_positions);
}

void Identity::check_resumable(const Folder& folder) const {
  const Json& previous = folder.previous();
  const auto refuse_change = [&](const std::string& what, const char* kind) {
    refuse(
        "can't resume {}: the {} has changed since that run began. Use the same {}, or --overwrite "
        "to start again",
        settings_.out.string(), what, kind);
  };
  Json before = comparable_identity(previous.at("identity"), json());
  const int64_t n_done = folder.is_finished() ? count_rows(feed_.sets) : folder.n_rows_done();
  const auto has_same_rows = [&] {
    return previous.value("images_done", Json()) == dataset_.rows_digest(n_done);
  };
  // Images that the run has not reached may change, as a damaged one must.
  if (!folder.is_finished() && !dataset_.has_stream() &&
      before.value("input but for images", Json()) == json().at("input but for images") &&
      has_same_rows())
    before.erase("input");
  for (const std::string file : {"model", "input", "linked input", "list of class names"}) {
    if (before.contains(file) && before.at(file) != json().at(file)) refuse_change(file, "files");
  }
  if (const std::string changed = first_difference(before, json()); !changed.empty())
    refuse_change("setting " + changed, "settings");
  if (!dataset_.has_stream()) return;
  dataset_.replay(n_done);
  if (!has_same_rows()) refuse_change("input", "data");
}

}  // namespace dropcast

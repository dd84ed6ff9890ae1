#include "results/folder.h"

#include <set>

#include "support/errors.h"

namespace dropcast {
namespace {

namespace fs = std::filesystem;

const fs::path kSummary = "summary.json";
const fs::path kCheckpoint = "checkpoint.json";

Json read_record(const fs::path& path) {
  const File file = File::read(path, "result");
  Json record = Json::parse(file.text_at(0, file.size()), nullptr, false);
  if (!record.is_object() || !record.contains("format_version")) {
    refuse("{} is damaged, or was not written by dropcast", path.string());
  }
  if (record["format_version"] > kFormatVersion) {
    refuse("{} has the format {}, of a later dropcast", path.string(),
           record["format_version"].dump());
  }
  return record;
}

/// The files that an earlier run's summary lists. A summary that can't be read lists none.
std::vector<fs::path> listed_files(const fs::path& summary) {
  std::vector<fs::path> names;
  try {
    for (const Json& name : read_record(summary).value("files", Json::array())) {
      const fs::path path = fs::path(name.get<std::string>()).lexically_normal();
      names.push_back(!path.empty() && *path.begin() == kCasesFolder ? path : path.filename());
    }
  } catch (const InputError&) {
    names.clear();
  }
  return names;
}

/// Release 0.1 left a file of the prefix's own name, which goes with the rest.
bool is_claim(const fs::path& name) {
  return name.filename().string().starts_with(std::string(Claim::kPrefix) + ".");
}

std::vector<fs::path> names_in(const fs::path& folder) {
  std::vector<fs::path> names;
  for (const auto& entry : fs::directory_iterator(folder)) names.push_back(entry.path().filename());
  std::ranges::sort(names);
  return names;
}

}  // namespace

Folder::Folder(const Settings& settings)
    : path_(settings.out),
      partial_(path_ / ".partial"),
      was_there_(fs::exists(path_)),
      store_(partial_) {
  if (was_there_ && !fs::is_directory(path_))
    refuse("--out {} is a file, not a folder", path_.string());
  if (was_there_ && !fs::exists(partial_)) check_contents(settings);
  std::error_code error;
  fs::create_directories(partial_, error);
  if (error) refuse("can't write to the output folder {}: {}", path_.string(), error.message());
  constexpr double kMostPatienceSeconds = 20;
  claim_.emplace(partial_, std::min(settings.timeout_s, kMostPatienceSeconds));
  if (fs::exists(partial_ / kSummary)) finish_publishing();
  check_contents(settings);
  if (!settings.resume) return;
  if (fs::exists(partial_ / kCheckpoint)) {
    previous_ = read_record(partial_ / kCheckpoint);
  } else if (fs::exists(path_ / kSummary)) {
    previous_ = read_record(path_ / kSummary);
  }
}

Folder::~Folder() {
  std::error_code ignored;
  if (!claim_->holds() || fs::exists(partial_ / kCheckpoint, ignored) ||
      fs::exists(partial_ / kSummary, ignored))
    return;
  for (const auto& entry : fs::directory_iterator(partial_, ignored)) {
    if (!is_claim(entry.path())) fs::remove_all(entry.path(), ignored);
  }
  claim_.reset();
  fs::remove(partial_, ignored);
  if (!was_there_ && fs::is_empty(path_, ignored)) fs::remove(path_, ignored);
}

void Folder::check_claim() const {
  if (!claim_->holds()) fail("another dropcast job has taken over {}", path_.string());
}

void Folder::check_contents(const Settings& settings) const {
  if (settings.overwrite) return;
  if (fs::exists(partial_ / kCheckpoint)) {
    if (settings.resume) return;
    refuse(
        "the output folder {} already exists, with an unfinished run. Give --resume to continue "
        "it, or --overwrite to start again",
        path_.string());
  }
  if (settings.resume && fs::exists(path_ / kSummary)) return;
  for (const fs::path& name : names_in(path_)) {
    if (name == ".partial") continue;
    // A job's log may well be in the folder before a first run with --resume.
    const fs::path type = name.extension();
    if (settings.resume && type != ".npy" && type != ".csv" && type != ".html" && type != ".json")
      continue;
    refuse(
        "the output folder {} already exists and holds {}. Give --overwrite to replace the "
        "results in it, or choose another --out",
        path_.string(), name.string());
  }
}

std::vector<fs::path> Folder::new_files() const {
  std::vector<fs::path> names;
  for (const auto& entry : fs::recursive_directory_iterator(partial_)) {
    if (!entry.is_directory()) names.push_back(entry.path().lexically_relative(partial_));
  }
  std::ranges::sort(names);
  std::erase_if(names, [](const fs::path& name) {
    return name.string().starts_with(Claim::kPrefix) || name == kCheckpoint ||
           name.extension() == ".new";
  });
  return names;
}

void Folder::check_free(const std::vector<fs::path>& names) const {
  const std::vector<fs::path> listed = listed_files(path_ / kSummary);
  std::set<fs::path> ours(listed.begin(), listed.end());
  if (!ours.empty()) ours.insert(kSummary);
  for (fs::path name : names) {
    // A file may be where a folder is needed.
    while (name.has_parent_path() && !fs::is_directory(path_ / name.parent_path()))
      name = name.parent_path();
    if (!fs::exists(fs::symlink_status(path_ / name)) || ours.contains(name)) continue;
    refuse(
        "the results would replace {}, which no finished run in that folder lists as its own. "
        "Move it, or choose another --out",
        (path_ / name).string());
  }
}

ArrayStore& Folder::open_store() {
  if (!previous_.is_null()) return store_;
  fs::remove(partial_ / kCheckpoint);
  for (const fs::path& name : names_in(partial_)) {
    if (!is_claim(name)) fs::remove_all(partial_ / name);
  }
  return store_;
}

void Folder::checkpoint(const Json& record) {
  store_.sync();
  check_claim();
  Json all = {{"format_version", kFormatVersion}};
  all.update(record);
  write_atomically(partial_ / kCheckpoint, json_text(all));
}

void Folder::publish(Json& summary, const std::function<bool(const std::string&)>& keeps) {
  store_.sync();
  check_claim();
  std::vector<fs::path> names = new_files();
  std::erase_if(names, std::not_fn(keeps));
  summary["files"] = names;
  names.push_back(kSummary);
  check_free(names);
  write_atomically(partial_ / kSummary, json_text(summary));
  finish_publishing();
}

// Each step can be repeated, so that a restart completes what a kill cut short.
void Folder::finish_publishing() {
  const fs::path replaced = partial_ / "replaced.json";
  if (fs::exists(path_ / kSummary)) fs::rename(path_ / kSummary, replaced);
  for (const fs::path& name : listed_files(replaced)) {
    if (fs::is_regular_file(path_ / name)) fs::remove(path_ / name);
    std::error_code is_in_use;
    for (fs::path inner = name.parent_path(); !inner.empty(); inner = inner.parent_path()) {
      if (fs::is_directory(fs::symlink_status(path_ / inner))) fs::remove(path_ / inner, is_in_use);
    }
  }
  fs::remove(replaced);
  std::set<fs::path> subfolders;
  for (const fs::path& name : listed_files(partial_ / kSummary)) {
    for (fs::path inner = name.parent_path(); !inner.empty(); inner = inner.parent_path()) {
      if (subfolders.insert(path_ / inner).second) fs::create_directories(path_ / inner);
    }
    if (fs::exists(partial_ / name)) fs::rename(partial_ / name, path_ / name);
  }
  std::ranges::for_each(subfolders, sync_folder);
  fs::remove(partial_ / kCheckpoint);
  sync_folder(path_);
  fs::rename(partial_ / kSummary, path_ / kSummary);
  sync_folder(path_);
}

Json read_summary(const fs::path& folder) {
  if (!fs::exists(folder / kSummary)) {
    refuse("{} has no summary.json, so it holds no finished run", folder.string());
  }
  return read_record(folder / kSummary);
}

std::string write_outputs(const fs::path& folder, bool overwrite,
                          const std::vector<std::pair<std::string, std::string>>& files) {
  const auto paths =
      collect(files, [&](const auto& file) { return (folder / file.first).string(); });
  for (const std::string& path : paths) {
    if (!overwrite && fs::exists(path))
      refuse("{} already exists. Give --overwrite, or another --out", path);
  }
  if (!folder.empty()) fs::create_directories(folder);
  for (const auto& [name, text] : files) write_atomically(folder / name, text);
  return fmt::to_string(fmt::join(paths, ", "));
}

std::string json_text(const Json& json) {
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

}  // namespace dropcast

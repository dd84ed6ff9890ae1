#pragma once

#include <filesystem>
#include <optional>

#include "data/array_store.h"
#include "results/claim.h"
#include "tasks/task.h"

namespace dropcast {

constexpr int kFormatVersion = 1;
/// The only folder among the results.
inline const std::filesystem::path kCasesFolder = "cases";

/// The output folder, which one process holds at a time.
///
/// A run writes into its `.partial` subfolder, and moves the files out when all are whole,
/// summary.json last. So a kill at any instant leaves either whole results or a state to resume.
class Folder {
 public:
  /// Claims the folder. Refuses one that is in use, or holds something that was not to be replaced.
  explicit Folder(const Settings& settings);
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  /// Leaves nothing behind unless there is a checkpoint.
  ~Folder();

  /// What is being resumed: a checkpoint or a summary, with its "identity". Null for a new run.
  const Json& previous() const { return previous_; }
  bool is_finished() const { return previous_.contains("files"); }
  int64_t n_rows_done() const {
    return previous_.is_null() ? 0 : previous_.value("rows_done", int64_t{0});
  }

  /// Where the run writes. Drops what an earlier run left there, unless that is being resumed.
  ArrayStore& open_store();
  /// Refuses if one of these would replace a file that no earlier summary lists.
  void check_free(const std::vector<std::filesystem::path>& names) const;
  /// Throws if another job has taken the folder, as it may from one that was frozen.
  void check_claim() const;
  /// Makes the rows that are done durable, and then the record that says which they are.
  void checkpoint(const Json& record);
  /// Adds the list of files to the summary, and makes the results whole. The others are dropped.
  void publish(Json& summary, const std::function<bool(const std::string&)>& keeps);

 private:
  void check_contents(const Settings& settings) const;
  std::vector<std::filesystem::path> new_files() const;
  void finish_publishing();

  std::filesystem::path path_;
  std::filesystem::path partial_;
  bool was_there_;
  std::optional<Claim> claim_;
  ArrayStore store_;
  Json previous_;
};

/// The summary of a finished run. Refuses a folder without one, or of a later format.
Json read_summary(const std::filesystem::path& folder);

/// Writes each text under its name, or refuses before any if one is in the way. Lists their paths.
std::string write_outputs(const std::filesystem::path& folder, bool overwrite,
                          const std::vector<std::pair<std::string, std::string>>& files);

/// JSON text in which a path that is not UTF-8 does no harm.
std::string json_text(const Json& json);

}  // namespace dropcast

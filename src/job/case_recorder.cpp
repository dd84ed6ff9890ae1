#include "job/case_recorder.h"

#include "job/result_files.h"
#include "options/option.h"
#include "support/errors.h"

namespace dropcast {
namespace {

ArrayStore& open_for_cases(Folder& folder, const Settings& settings, const Inputs& inputs,
                           const std::vector<std::string>& files) {
  std::vector<std::string> choices = kCaseMaps;
  choices.emplace_back("predictions");
  check_keep(settings, choices);
  std::vector<std::filesystem::path> paths = {"summary.json", "report.html", "predictions.csv",
                                              "rows.npy"};
  std::set<std::string> names;
  for (const std::string& name : name_cases(inputs, {0, inputs.n_rows()})) {
    if (!names.insert(name).second) refuse("two cases have the name {}. Rename one", name);
    if (Json::parse(json_text(name)) != name)
      refuse("the name of the case {:?} is not UTF-8. Rename it", name);
    for (const std::string& file : files) paths.push_back(kCasesFolder / name / file);
  }
  folder.check_free(paths);
  return folder.open_store();
}

}  // namespace

CaseRecorder::CaseRecorder(Folder& folder, const Identity& identity, const Settings& settings,
                           const Inputs& inputs, const Case& first, const Pixels& pixels,
                           int64_t n_done, const Console& console, PhaseTimes& times)
    : folder_(folder),
      identity_(identity),
      settings_(settings),
      pixels_(pixels),
      n_cases_(inputs.n_rows()),
      n_done_(n_done),
      console_(console),
      times_(times),
      store_(open_for_cases(folder, settings, inputs, map_files(first, pixels, settings))),
      progress_(console, n_cases_, n_done) {}

bool CaseRecorder::keeps(const std::string& file) const {
  if (file == "predictions.csv") return keeps_result(settings_, "predictions");
  return !file.starts_with(kColumnPrefix) && !file.starts_with(kPlainPrefix + kColumnPrefix);
}

// A round reads one file of sums and writes another. The maps are counted as if they did not
// shrink.
void CaseRecorder::check_room(const Case& one, bool has_plain_pass) const {
  const int64_t n_planes = pixels_.n_probabilities() + pixels_.n_maps();
  const int64_t sum_bytes =
      (4 * n_planes + pixels_.n_structures()) * c10::multiply_integers(one.grid.model_shape());
  const bool keeps_mean = keeps_result(settings_, "mean");
  const int64_t map_bytes =
      4 * (keeps_mean ? n_planes + 2 : 3) * c10::multiply_integers(one.grid.own_shape());
  const auto n_bytes = static_cast<double>(
      std::max(2 * sum_bytes, (has_plain_pass ? 2 : 1) * sum_bytes + map_bytes));
  check_disk(settings_, n_bytes, "writing up to " + bytes_text(n_bytes) + " at a time");
}

std::shared_ptr<SumFile> CaseRecorder::open_sums(const SharedCase& one,
                                                 const std::string& stage) const {
  return std::make_shared<SumFile>(
      store_.folder() / fmt::format("{}sums.{}.{}", kColumnPrefix, n_done_, stage), one.windows,
      pixels_, one.slab_axis);
}

void CaseRecorder::resume(const SharedCase& one, const Json& checkpoint, CaseSums& sums) {
  sums.sampled = open_sums(one, std::to_string(checkpoint.at("samples").size()));
  sums.volumes =
      at::tensor(checkpoint.at("volumes").get<std::vector<double>>()).view(sums.volumes.sizes());
  checkpointed_ = sums.sampled;
  checkpointed_->set_staying(true);
  if (checkpointed_->file().size() != checkpointed_->n_bytes())
    refuse("{} is damaged. Give --overwrite to start again", checkpointed_->file().path().string());
}

void CaseRecorder::write(Case one, CaseSums sums) {
  flush();
  writing_ =
      writer_.submit([this, position = n_done_, one = std::move(one), sums = std::move(sums)] {
        const auto timed = times_.measure(Phase::kWriting);
        folder_.check_claim();
        for (const auto& [name, row] : finish_case(one, sums, pixels_, settings_,
                                                   store_.folder() / kCasesFolder / one.name)) {
          store_.create(name, with_rows(n_cases_, row.sizes()), row.scalar_type());
          store_.write(name, position, row.unsqueeze(0));
        }
        progress_.update(position + 1);
        if (position + 1 == n_cases_) progress_.close();
      });
  ++n_done_;
}

void CaseRecorder::flush() {
  const auto timed = times_.measure(Phase::kWaiting);
  if (writing_.valid()) writing_.get();
}

void CaseRecorder::save(const Json& state, const CaseProgress& next) {
  flush();
  Json record = {{"rows_done", n_done_}};
  record.update(state);
  identity_.add_to(record, n_done_);
  if (next.sums.sampled) {
    Shape samples;
    for (int64_t i = 0; i < std::ssize(next.is_done); ++i) {
      if (next.is_done[i]) samples.push_back(i);
    }
    const double* volumes = next.sums.volumes.const_data_ptr<double>();
    record["case"] = {{"samples", samples},
                      {"volumes", std::vector(volumes, volumes + next.sums.volumes.numel())}};
    identity_.add_to(record["case"], n_done_ + 1);
    record["case"].erase("identity");
    next.sums.sampled->file().sync();
    next.sums.sampled->set_staying(true);
  }
  folder_.checkpoint(record);
  if (checkpointed_ && checkpointed_ != next.sums.sampled) checkpointed_->set_staying(false);
  checkpointed_ = next.sums.sampled;
  since_checkpoint_ = {};
}

void CaseRecorder::start_again() {
  flush();
  n_done_ = 0;
  progress_ = {console_, n_cases_, 0};
}

}  // namespace dropcast

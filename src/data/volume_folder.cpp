// NIfTI files as rows: one file, or a folder with one or with several for each case.

#include <regex>

#include "data/file_rows.h"
#include "data/formats.h"
#include "data/mask_names.h"
#include "data/nifti.h"
#include "data/regrid.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// The files of each case, by its name.
using CaseFiles = std::vector<std::pair<std::string, std::vector<std::filesystem::path>>>;

const std::regex kVolumeName(R"(([^.].*)\.nii(\.gz)?)", std::regex::icase);

CaseFiles list_volumes(const std::filesystem::path& folder) {
  std::map<std::string, std::vector<std::filesystem::path>> found;
  std::error_code unreadable;
  for (const auto& entry : std::filesystem::directory_iterator(folder, unreadable)) {
    const std::string name = entry.path().filename();
    std::smatch parts;
    if (!std::regex_match(name, parts, kVolumeName) || entry.is_directory()) continue;
    found[parts[1]].push_back(entry.path());
    if (found[parts[1]].size() > 1)
      refuse("{} holds two files for the case {}. Keep one", folder.string(), parts.str(1));
  }
  return {found.begin(), found.end()};
}

/// nnU-Net's NAME_0000, NAME_0001 and so on are one case. Cases may be numbered like that too,
/// which the model's channels tell: it can take only one of the two.
CaseFiles join_channels(CaseFiles files, int64_t n_channels) {
  CaseFiles cases;
  for (const auto& [name, paths] : files) {
    if (name.size() > 5 && name.ends_with("_0000"))
      cases.push_back({name.substr(0, name.size() - 5), {}});
    if (cases.empty() ||
        name != fmt::format("{}_{:04}", cases.back().first, cases.back().second.size()))
      return files;
    cases.back().second.push_back(paths[0]);
  }
  const auto n_in_file = read_nifti_header(File::read(files[0].second[0], "input")).n_channels;
  return cases.size() < files.size() && n_in_file == n_channels ? files : cases;
}

CaseFiles pair_labels(const CaseFiles& files, const std::vector<std::string>& names,
                      const std::filesystem::path& folder) {
  const std::map<std::string, std::vector<std::filesystem::path>> by_name(files.begin(),
                                                                          files.end());
  const auto as_file = [](const std::string& name) { return name + ".nii"; };
  std::vector<std::string> paired = names;
  const auto missing =
      std::ranges::find_if(names, [&](auto& name) { return !by_name.contains(name); });
  if (missing != names.end()) {
    if (files.size() != names.size())
      refuse("{} has no labels for the case {}", folder.string(), *missing);
    paired = pair_masks(collect(names, as_file),
                        collect(files, [&](const auto& file) { return as_file(file.first); }));
    for (std::string& name : paired) name.resize(name.size() - as_file("").size());
  }
  return collect(paired,
                 [&](const std::string& name) { return std::pair(name, by_name.at(name)); });
}

class Volumes final : public FileRows {
 public:
  Volumes(CaseFiles cases, const ReadRequest& request)
      : FileRows(collect(cases, &CaseFiles::value_type::first)),
        cases_(std::move(cases)),
        request_(request) {
    if (!request.settings.resize.empty() || !request.settings.crop.empty())
      refuse("--resize and --crop are not for NIfTI files. Give --spacing or --window");
    int64_t n_first_channels = 0;
    for (const auto& [name, paths] : cases_) {
      int64_t n_channels = 0;
      for (const std::filesystem::path& path : paths) {
        NiftiHeader header = read_nifti_header(File::read(path, request.role));
        n_channels += header.n_channels;
        if (path == paths[0]) spaces_.push_back(header.space);
        check_same_grid(spaces_.back(), header.space, paths[0].string(), path.string());
      }
      if (n_first_channels == 0) n_first_channels = n_channels;
      if (n_channels != n_first_channels) {
        refuse("the case {} has {} channels, and {} has {}", name, n_channels, cases_[0].first,
               n_first_channels);
      }
    }
    for (size_t row = 1; row < cases_.size(); ++row) grid_of(row);
    shape_ = with_rows(std::ssize(cases_), with_rows(n_first_channels, grid_of(0).model_shape()));
  }

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return at::kFloat; }
  std::optional<VoxelSpace> space(int64_t row) const override { return spaces_[row]; }

  at::Tensor read(Range rows) const override {
    Tensors volumes;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const Regrid grid = grid_of(row);
      volumes.push_back(grid.to_model(grid.own_order(read_case(row).to(at::kFloat))));
      if (volumes.back().sizes() == row_shape()) continue;
      refuse(
          "the volume {} comes to {}, and the first to {}. Only --task segmentation takes several "
          "sizes",
          path_of(row).string(), shape_text(volumes.back().sizes()), shape_text(row_shape()));
    }
    return at::stack(volumes);
  }

  at::Tensor read_case(int64_t row) const override {
    Tensors channels;
    for (const std::filesystem::path& path : cases_[row].second) {
      const File file = File::read(path, request_.role);
      const NiftiHeader header = read_nifti_header(file);
      check_same_grid(spaces_[row], header.space, "the file as it was", path.string());
      channels.push_back(read_nifti(file, header));
      if (cases_[row].second.size() > 1) channels.back() = channels.back().to(at::kFloat);
      file.check_unchanged();
    }
    note_content(row, content_digest(row));
    const at::Tensor values = channels.size() == 1 ? channels[0] : at::cat(channels);
    const std::optional<double>& scale = request_.settings.input_scale;
    return scale && request_.role == "input" ? values.to(at::kFloat) / *scale : values;
  }

 private:
  std::filesystem::path path_of(int64_t row) const override { return cases_[row].second[0]; }

  std::string content_digest(int64_t row) const override {
    std::string digests;
    for (const std::filesystem::path& path : cases_[row].second)
      digests += File::read(path, request_.role).digest();
    return digest_of(digests);
  }

  Regrid grid_of(size_t row) const {
    try {
      return {spaces_[row].shape, spaces_[row], request_.settings};
    } catch (const InputError& error) {
      refuse("{}: {}", cases_[row].second[0].string(), error.what());
    }
  }

  CaseFiles cases_;
  ReadRequest request_;
  std::vector<VoxelSpace> spaces_;
  Shape shape_;
};

}  // namespace

std::unique_ptr<Source> open_volume(const FilePtr& file, const Location& location,
                                    const ReadRequest& request) {
  const std::string name = location.path.filename();
  if (!is_nifti(*file) && !std::regex_match(name, kVolumeName)) return nullptr;
  const CaseFiles one{{std::regex_replace(name, kVolumeName, "$1"), {location.path}}};
  return std::make_unique<Volumes>(join_channels(one, request.n_channels), request);
}

std::unique_ptr<Source> open_volume_folder(const Location& location, const ReadRequest& request) {
  const CaseFiles files = list_volumes(location.path);
  if (files.empty()) return nullptr;
  return std::make_unique<Volumes>(request.image_names.empty()
                                       ? join_channels(files, request.n_channels)
                                       : pair_labels(files, request.image_names, location.path),
                                   request);
}

bool holds_volumes(const std::filesystem::path& path) {
  if (std::filesystem::is_directory(path)) return !list_volumes(path).empty();
  return std::filesystem::is_regular_file(path) && is_nifti(File::read(path, "input"));
}

}  // namespace dropcast

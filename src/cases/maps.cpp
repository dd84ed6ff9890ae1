#include "cases/maps.h"

#include "cases/picture.h"
#include "data/nifti.h"
#include "options/option.h"
#include "results/pictures.h"
#include "tasks/class_scores.h"
#include "tasks/kinds.h"
#include "tasks/overlap.h"

namespace dropcast {
namespace {

at::ScalarType prediction_dtype(const Pixels& pixels) {
  return pixels.n_classes() <= 256 ? at::kByte : at::kInt;
}

bool has_png(const Case& one, const Pixels& pixels) {
  return !one.space && one.n_axes == 2 && !pixels.is_multi_label() &&
         prediction_dtype(pixels) == at::kByte;
}

/// One case's maps on its own grid, a slab at a time.
class Slabs {
 public:
  struct Maps {
    Range slab;
    // [planes, voxels]
    at::Tensor mean;
    at::Tensor mutual_information;
    at::Tensor entropy;
    at::Tensor prediction;
  };

  Slabs(const Case& one, const SumFile& sums, int64_t n_samples, const Pixels& pixels)
      : grid_(one.grid), sums_(sums), n_samples_(n_samples), pixels_(pixels) {}

  // The information is interpolated as it is, so that resampling adds none.
  void for_each(const std::function<void(const Maps&)>& visit) const {
    const int64_t n_means = pixels_.n_probabilities();
    const auto read = [&](Range depths) {
      at::Tensor all = sums_.read_slab({0, n_means + pixels_.n_maps()}, depths).div_(n_samples_);
      const at::Tensor flat = all.movedim(1 + grid_.slab_axis(), 1).view({all.size(0), -1});
      const at::Tensor expected = flat.slice(0, n_means);
      const at::Tensor information =
          (pixels_.entropy(flat.slice(0, 0, n_means)) - expected).clamp_min_(0);
      expected.copy_(n_samples_ > 1 ? information : information.zero_());
      return all;
    };
    for_each_range(n_means, [&](Range slab) {
      const at::Tensor all = grid_.to_own(slab, read).flatten(1);
      const at::Tensor mean = all.slice(0, 0, n_means);
      visit({slab, mean, all.slice(0, n_means), pixels_.entropy(mean), pixels_.prediction(mean)});
    });
  }

  void for_each_of_mean(int64_t plane, const std::function<void(const at::Tensor&)>& visit) const {
    const auto read = [&](Range depths) {
      return sums_.read_slab({plane, plane + 1}, depths).div_(n_samples_);
    };
    for_each_range(1, [&](Range slab) { visit(grid_.to_own(slab, read)); });
  }

 private:
  void for_each_range(int64_t n_planes, const std::function<void(Range)>& visit) const {
    constexpr double kSlabValues = 1 << 22;
    const Shape& shape = grid_.own_shape();
    const double slice =
        static_cast<double>(n_planes * shape[1] * shape[2]) / std::min(grid_.voxel_ratio(), 1.0);
    const auto length = static_cast<int64_t>(std::ceil(kSlabValues / slice));
    for (int64_t i = 0; i * length < shape[0]; ++i) visit(Range{0, shape[0]}.piece(i, length));
  }

  const Regrid& grid_;
  const SumFile& sums_;
  int64_t n_samples_;
  const Pixels& pixels_;
};

class LabelScores {
 public:
  LabelScores(const Case& one, const Pixels& pixels)
      : labels_(one.labels),
        pixels_(pixels),
        scores_(pixels.n_classes(), 1, false),
        overlap_(pixels) {}

  void add(const Slabs::Maps& maps) {
    const at::Tensor truth = labels_.slice(1, maps.slab.begin, maps.slab.end).flatten(1);
    overlap_.add(maps.prediction, maps.entropy, truth);
    pixels_.classes(truth.size(1))
        .for_each_labelled(*wrap_tensor(maps.mean.unsqueeze(0)), *wrap_tensor(truth.unsqueeze(0)),
                           std::bind_front(&ClassScores::add, &scores_));
  }

  void add_to(Arrays& arrays, const std::string& prefix) const {
    arrays.push_back({prefix + "dice", overlap_.dice().to(at::kFloat)});
    arrays.push_back({prefix + kCaseTotals, scores_.totals()});
    arrays.push_back({prefix + kCaseOverlap, overlap_.record()});
  }

 private:
  at::Tensor labels_;
  const Pixels& pixels_;
  ClassScores scores_;
  Overlap overlap_;
};

/// The files of one case. A NIfTI file has one plane after another, so one with several takes a
/// walk through the slabs for each. A .npy file has them side by side.
class MapFiles {
 public:
  MapFiles(const Case& one, const Pixels& pixels, const Settings& settings,
           const std::filesystem::path& folder)
      : case_(one), pixels_(pixels), folder_(folder), arrays_(folder) {
    std::ranges::copy_if(kCaseMaps, std::back_inserter(names_),
                         std::bind_front(keeps_result, std::cref(settings)));
    if (!names_.empty()) std::filesystem::create_directories(folder);
    for (const std::string& name : names_) {
      const int64_t n_planes = name == "mean"            ? pixels.n_probabilities()
                               : pixels.is_multi_label() ? pixels.n_maps()
                                                         : 0;
      const at::ScalarType dtype = name == "prediction" ? prediction_dtype(pixels) : at::kFloat;
      Shape shape(one.grid.own_shape().begin(), one.grid.own_shape().begin() + one.n_axes);
      if (n_planes > 0) shape.push_back(n_planes);
      if (one.space) {
        volumes_.try_emplace(name, folder / (name + ".nii.gz"), *one.space, n_planes, dtype);
      } else {
        arrays_.create(name, shape, dtype);
      }
    }
  }

  void add(const Slabs::Maps& maps) {
    const int64_t first_voxel =
        maps.slab.begin * case_.grid.own_shape()[1] * case_.grid.own_shape()[2];
    for (const std::string& name : names_) {
      const at::Tensor& planes = map_named(maps, name);
      if (case_.space) {
        volumes_.at(name).append(planes[0]);
      } else {
        arrays_.write_at(name, first_voxel * planes.size(0), planes.t());
      }
    }
  }

  void close(const Slabs& slabs) {
    for (auto& [name, volume] : volumes_) {
      const int64_t n_planes = name == "mean" ? pixels_.n_probabilities() : pixels_.n_maps();
      for (int64_t plane = 1; plane < n_planes; ++plane) {
        if (name == "mean") {
          slabs.for_each_of_mean(plane, std::bind_front(&NiftiWriter::append, &volume));
        } else {
          slabs.for_each(
              [&](const Slabs::Maps& maps) { volume.append(map_named(maps, name)[plane]); });
        }
      }
      volume.close();
    }
    if (names_.empty()) return;
    arrays_.sync();
    if (has_png(case_, pixels_) && names_[0] == "prediction") {
      const Source& classes = arrays_["prediction"];
      write_atomically(folder_ / "prediction.png",
                       classes_png(classes.read({0, classes.n_rows()})));
    }
    sync_folder(folder_);
    sync_folder(folder_.parent_path());
  }

 private:
  static const at::Tensor& map_named(const Slabs::Maps& maps, const std::string& name) {
    if (name == "mean") return maps.mean;
    if (name == "entropy") return maps.entropy;
    return name == "prediction" ? maps.prediction : maps.mutual_information;
  }

  const Case& case_;
  const Pixels& pixels_;
  std::filesystem::path folder_;
  std::vector<std::string> names_;
  ArrayStore arrays_;
  std::map<std::string, NiftiWriter> volumes_;
};

/// Roy et al., 2019, have the variation and the overlap.
Arrays describe_volumes(const Case& one, const at::Tensor& n_predicted, const CaseSums& sums,
                        double coverage) {
  const double voxel = one.space ? one.space->voxel_ml() : 1;
  const at::Tensor volumes = sums.volumes * (voxel * one.grid.voxel_ratio());
  const int64_t n_samples = volumes.size(0);
  const at::Tensor variation = volumes.std(0, /*unbiased=*/n_samples > 1) / volumes.mean(0);
  Arrays arrays = {{one.space ? "volume_ml" : "volume_pixels", n_predicted * voxel},
                   {"volume_lower", volumes.quantile((1 - coverage) / 2, 0)},
                   {"volume_upper", volumes.quantile((1 + coverage) / 2, 0)},
                   {"volume_variation", variation},
                   {"sample_overlap", sums.sampled->sample_overlap()},
                   {"standard_error", variation.nan_to_num().max() / std::sqrt(n_samples)}};
  for (Array& array : arrays) array.rows = array.rows.to(at::kFloat);
  return arrays;
}

}  // namespace

std::vector<std::string> map_files(const Case& like, const Pixels& pixels,
                                   const Settings& settings) {
  std::vector<std::string> files;
  for (const std::string& name : kCaseMaps) {
    if (!keeps_result(settings, name)) continue;
    files.push_back(name + (like.space ? ".nii.gz" : ".npy"));
    if (name == "prediction" && has_png(like, pixels)) files.emplace_back("prediction.png");
  }
  return files;
}

Arrays finish_case(const Case& one, const CaseSums& sums, const Pixels& pixels,
                   const Settings& settings, const std::filesystem::path& folder) {
  const Slabs slabs(one, *sums.sampled, sums.volumes.size(0), pixels);
  MapFiles files(one, pixels, settings, folder);
  LabelScores scores(one, pixels);
  CasePicture picture(one, pixels);
  const at::Tensor n_predicted = at::zeros({pixels.n_structures()}, at::kDouble);
  double entropy = 0;
  double information = 0;
  slabs.for_each([&](const Slabs::Maps& maps) {
    files.add(maps);
    picture.add(maps.slab, maps.prediction, maps.entropy);
    if (one.labels.defined()) scores.add(maps);
    n_predicted.add_(pixels.structures(maps.prediction).sum(1, false, at::kDouble));
    entropy += maps.entropy.sum().item<double>();
    information += maps.mutual_information.sum().item<double>();
  });
  files.close(slabs);

  Arrays arrays = describe_volumes(one, n_predicted, sums, settings.task.coverage);
  const auto n_units =
      static_cast<double>(pixels.n_maps() * c10::multiply_integers(one.grid.own_shape()));
  arrays.push_back({"mean_entropy", at::full({}, entropy / n_units, at::kFloat)});
  arrays.push_back({"mean_mutual_information", at::full({}, information / n_units, at::kFloat)});
  arrays.push_back({"rows", at::full({}, one.row, at::kLong)});
  arrays.push_back({kRowPictures, picture.draw()});
  if (one.labels.defined()) scores.add_to(arrays, "");
  if (sums.plain) {
    LabelScores plain(one, pixels);
    Slabs(one, *sums.plain, sums.n_plain, pixels)
        .for_each(std::bind_front(&LabelScores::add, &plain));
    plain.add_to(arrays, kPlainPrefix);
  }
  return arrays;
}

}  // namespace dropcast

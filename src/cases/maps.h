#pragma once

#include "cases/case.h"
#include "cases/sums.h"

namespace dropcast {

inline const std::vector<std::string> kCaseMaps = {"prediction", "mean", "entropy",
                                                   "mutual_information"};

/// All that has been drawn for a case.
struct CaseSums {
  std::shared_ptr<SumFile> sampled;
  at::Tensor volumes;  ///< float64 [samples of all members, structures], in the model's voxels.
  std::shared_ptr<SumFile> plain;  ///< Null unless the plain pass is scored.
  int64_t n_plain = 0;
};

/// The files in the folder of a case like that one.
std::vector<std::string> map_files(const Case& like, const Pixels& pixels,
                                   const Settings& settings);

/// Takes the statistics back to the case's own grid, writes its maps into `folder`, and gives its
/// row of each stored array.
Arrays finish_case(const Case& one, const CaseSums& sums, const Pixels& pixels,
                   const Settings& settings, const std::filesystem::path& folder);

}  // namespace dropcast

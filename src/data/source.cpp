#include "data/source.h"

#include "data/npy.h"
#include "support/errors.h"

namespace dropcast {

at::Tensor Source::gather(const at::Tensor& indices) const {
  const auto index = indices.accessor<int64_t, 1>();
  std::vector<Tensors> runs;
  for (int64_t i = 0; i < index.size(0);) {
    Range run{index[i], index[i]};
    for (; i < index.size(0) && index[i] == run.end; ++i) ++run.end;
    runs.push_back({read(run)});
  }
  return join_rows(runs)[0];
}

std::unique_ptr<Source> open_source(const std::filesystem::path& path, std::string_view role) {
  File file = File::read(path, role);
  if (file.size() == 0) refuse("the {} file {} is empty", role, path.string());
  if (!is_npy(file)) {
    refuse("the {} file {} is not a .npy array. Save it with numpy.save", role, path.string());
  }
  std::unique_ptr<Source> source = open_npy(std::move(file));
  if (source->shape().empty() || c10::multiply_integers(source->shape()) == 0) {
    refuse("the {} file {} has no rows: its shape is {}", role, path.string(),
           shape_text(source->shape()));
  }
  return source;
}

}  // namespace dropcast

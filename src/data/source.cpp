#include "data/source.h"

#include <algorithm>

#include "data/formats.h"
#include "support/errors.h"

namespace dropcast {
namespace {

constexpr std::array kReaders = {DROPCAST_READERS};

std::unique_ptr<Source> open_any(const Location& location, const ReadRequest& request) {
  if (std::filesystem::is_directory(location.path)) {
    std::unique_ptr<Source> volumes = open_volume_folder(location, request);
    return volumes ? std::move(volumes) : open_image_folder(location, request);
  }
  const auto file = std::make_shared<const File>(File::read(location.path, request.role));
  if (file->size() == 0) refuse("the {} file {} is empty", request.role, location.path.string());
  std::unique_ptr<Source> source;
  for (size_t i = 0; !source; ++i) source = kReaders.at(i)(file, location, request);
  return source;
}

class TensorSource final : public Source {
 public:
  TensorSource(const at::Tensor& tensor, std::vector<std::string> class_names)
      : tensor_(tensor.detach()),
        shape_(tensor.sizes().vec()),
        class_names_(std::move(class_names)) {}

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return tensor_.scalar_type(); }
  std::vector<std::string> class_names() const override { return class_names_; }
  at::Tensor read(Range rows) const override {
    return take_rows(tensor_, rows).cpu().clone(at::MemoryFormat::Contiguous);
  }

  std::string digest() const override {
    const at::Tensor all = tensor_.cpu().contiguous();
    return digest_of({static_cast<const char*>(all.const_data_ptr()), all.nbytes()});
  }

 private:
  at::Tensor tensor_;
  Shape shape_;
  std::vector<std::string> class_names_;
};

}  // namespace

std::vector<Range> runs_of(const at::Tensor& indices) {
  const auto index = indices.accessor<int64_t, 1>();
  std::vector<Range> runs;
  for (int64_t i = 0; i < index.size(0); ++i) {
    if (runs.empty() || runs.back().end != index[i]) runs.push_back({index[i], index[i]});
    ++runs.back().end;
  }
  return runs;
}

// Rows are read in the file's order, since going back is slow in a compressed one.
at::Tensor Source::gather(const at::Tensor& indices) const {
  const auto [sorted, order] = indices.sort();
  const auto runs = collect(runs_of(sorted), [this](Range run) { return Tensors{read(run)}; });
  const at::Tensor rows = join_rows(runs)[0];
  return sorted.equal(indices) ? rows : rows.index_select(0, order.argsort());
}

Location Location::of(const std::filesystem::path& text) {
  const std::string whole = text.string();
  std::error_code too_long;
  for (size_t end = whole.size(); end != std::string::npos && end > 0;
       end = whole.rfind(':', end - 1)) {
    if (std::filesystem::exists(whole.substr(0, end), too_long)) {
      return {whole.substr(0, end), whole.substr(std::min(end + 1, whole.size()))};
    }
  }
  return {text, ""};
}

std::string choose_key(const std::vector<std::string>& keys, const Location& location,
                       const ReadRequest& request) {
  const auto has = [&](const std::string& key) {
    return std::ranges::find(keys, key) != keys.end();
  };
  if (location.key.empty() && keys == std::vector<std::string>{"labels"} &&
      request.role == "input" && request.likely_key != "labels") {
    refuse("{0} holds only the array labels. To take that as the input, give {0}:labels",
           location.path.string());
  }
  if (location.key.empty() && keys.size() == 1) return keys[0];
  const std::string& key = location.key.empty() ? request.likely_key : location.key;
  if (!key.empty() && has(key)) return key;
  const std::string path = location.path.string();
  if (keys.empty()) refuse("{} holds no array", path);
  if (!location.key.empty()) refuse("{} has no array {}. It has: {}", path, key, some_names(keys));
  refuse("{0} holds several arrays: {1}. Pick one, as in {0}:{2}", path, some_names(keys), keys[0]);
}

std::unique_ptr<Source> open_source(const std::filesystem::path& location,
                                    const ReadRequest& request) {
  std::unique_ptr<Source> source = open_any(Location::of(location), request);
  if (source->shape().empty() || std::ranges::count(source->shape(), 0) > 0) {
    refuse("the {} file {} has no rows: its shape is {}", request.role, location.string(),
           shape_text(source->shape()));
  }
  return source;
}

std::unique_ptr<Source> wrap_tensor(const at::Tensor& tensor,
                                    std::vector<std::string> class_names) {
  if (tensor.dim() == 0 || tensor.numel() == 0)
    refuse("a tensor of shape {} has no rows", shape_text(tensor.sizes()));
  return std::make_unique<TensorSource>(tensor, std::move(class_names));
}

}  // namespace dropcast

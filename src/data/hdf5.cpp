#include "data/formats.h"
#include "support/errors.h"

#ifdef DROPCAST_HAS_HDF5
#include <hdf5.h>

#include <mutex>
#include <numeric>
#endif

namespace dropcast {

#ifdef DROPCAST_HAS_HDF5
namespace {

/// The library is not thread-safe as a rule.
std::mutex hdf5_mutex;

/// HDF5 would lock a file that it only reads, which many clusters' file systems can't.
void without_locks(hid_t file_access) {
  H5Pset_file_locking(file_access, false, /*ignore_when_disabled=*/true);
}

/// Any of the library's objects, closed with this one.
class Hdf5Id {
 public:
  explicit Hdf5Id(hid_t id) : id_(id) {}
  Hdf5Id(const Hdf5Id&) = delete;
  Hdf5Id& operator=(const Hdf5Id&) = delete;
  ~Hdf5Id() {
    if (id_ >= 0) H5Idec_ref(id_);
  }
  hid_t operator*() const { return id_; }

 private:
  hid_t id_;
};

/// With the links to datasets, and links that lead nowhere, which may be meant as such.
std::vector<std::string> list_datasets(hid_t file) {
  std::vector<std::string> names;
  const auto add = [](hid_t root, const char* name, const H5L_info2_t* /*link*/,
                      void* list) -> herr_t {
    const Hdf5Id target(H5Oopen(root, name, H5P_DEFAULT));
    if (*target < 0 || H5Iget_type(*target) == H5I_DATASET)
      static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  H5Lvisit2(file, H5_INDEX_NAME, H5_ITER_INC, add, &names);
  return names;
}

/// The text that a call of the library writes, given a buffer and its size.
template <typename Call>
std::string hdf5_text(const Call& call) {
  std::string text(std::max<ssize_t>(call(nullptr, 0), 0), '\0');
  call(text.data(), text.size() + 1);
  return text;
}

std::optional<double> number_attribute(hid_t dataset, const char* name) {
  const Hdf5Id attribute(H5Aopen(dataset, name, H5P_DEFAULT));
  double value = 0;
  if (*attribute < 0 || H5Sget_simple_extent_npoints(*Hdf5Id(H5Aget_space(*attribute))) != 1 ||
      H5Aread(*attribute, H5T_NATIVE_DOUBLE, &value) < 0)
    return std::nullopt;
  return value;
}

/// Adds the files that hold a dataset's values. The library would read a missing shard as zeros.
void add_files(hid_t dataset, int depth, std::vector<FilePtr>& files) {
  namespace fs = std::filesystem;
  const fs::path path = hdf5_text(std::bind_front(H5Fget_name, dataset));
  if (std::ranges::none_of(files,
                           [&](const FilePtr& file) { return fs::equivalent(file->path(), path); }))
    files.push_back(std::make_shared<const File>(File::read(path, "linked")));
  const Hdf5Id layout(H5Dget_create_plist(dataset));
  size_t n_shards = 0;
  if (H5Pget_layout(*layout) == H5D_VIRTUAL) H5Pget_virtual_count(*layout, &n_shards);
  for (size_t i = 0; i < n_shards; ++i) {
    const fs::path name = hdf5_text(std::bind_front(H5Pget_virtual_filename, *layout, i));
    const std::string key = hdf5_text(std::bind_front(H5Pget_virtual_dsetname, *layout, i));
    // In the order in which the library looks.
    const fs::path rest = name.is_absolute() ? name.filename() : name;
    fs::path found = name == "." ? path : name.is_absolute() ? name : path.parent_path() / name;
    for (const fs::path& other : {path.parent_path() / rest, rest}) {
      if (!fs::exists(found)) found = other;
    }
    const Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
    without_locks(*access);
    const Hdf5Id file(H5Fopen(found.c_str(), H5F_ACC_RDONLY, *access));
    const Hdf5Id shard(H5Dopen2(*file, key.c_str(), H5P_DEFAULT));
    if (*shard < 0 || depth == 8) {
      refuse("{} takes rows from {}:{}, which is missing or can't be read", path.string(),
             name.string(), key);
    }
    add_files(*shard, depth + 1, files);
  }
}

/// With room for the chunks that neighbouring batches share, so that each is inflated once.
hid_t open_dataset(hid_t file, const std::string& key) {
  const Hdf5Id access(H5Pcreate(H5P_DATASET_ACCESS));
  H5Pset_chunk_cache(*access, 10007, 32 << 20, 1.0);
  return H5Dopen2(file, key.c_str(), *access);
}

class Hdf5Array final : public Source {
 public:
  Hdf5Array(FilePtr file, hid_t opened, std::string key)
      : files_{std::move(file)},
        key_(std::move(key)),
        dataset_(open_dataset(opened, key_)),
        is_reversed_(H5Aexists(*dataset_, "MATLAB_class") > 0),
        scale_(number_attribute(*dataset_, "scale_factor")),
        offset_(number_attribute(*dataset_, "add_offset")) {
    if (*dataset_ < 0) refuse("{} is damaged, or a link whose target is missing", name());
    add_files(*dataset_, 0, files_);
    const Hdf5Id space(H5Dget_space(*dataset_));
    std::vector<hsize_t> sizes(std::max(H5Sget_simple_extent_ndims(*space), 0));
    H5Sget_simple_extent_dims(*space, sizes.data(), nullptr);
    if (is_reversed_) std::ranges::reverse(sizes);
    shape_.assign(sizes.begin(), sizes.end());
    const Hdf5Id type(H5Dget_type(*dataset_));
    const size_t n_bytes = H5Tget_size(*type);
    const H5T_class_t kind = H5Tget_class(*type);
    if (kind == H5T_FLOAT || (kind == H5T_INTEGER && is_packed())) {
      std::tie(dtype_, memory_type_) = n_bytes > (kind == H5T_FLOAT ? 4U : 2U)
                                           ? std::pair(at::kDouble, H5T_NATIVE_DOUBLE)
                                           : std::pair(at::kFloat, H5T_NATIVE_FLOAT);
    } else if (kind == H5T_INTEGER && n_bytes == 1 && H5Tget_sign(*type) == H5T_SGN_NONE) {
      std::tie(dtype_, memory_type_) = std::pair(at::kByte, H5T_NATIVE_UINT8);
    } else if (kind != H5T_INTEGER && kind != H5T_ENUM) {
      refuse("{} does not hold plain numbers", name());
    }
    double n_per_row = 1;
    for (size_t axis = 1; axis < sizes.size(); ++axis)
      n_per_row *= static_cast<double>(sizes[axis]);
    if (n_per_row > 1e10)
      refuse("{} claims rows of {:g} values; the limit is 1e+10", name(), n_per_row);
  }

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return dtype_; }
  std::vector<FilePtr> files() const override { return files_; }
  bool is_sequential() const override { return true; }
  std::string digest() const override {
    return files_[0]->digest() + key_ + (is_reversed_ || is_packed() ? " decoded" : "");
  }

  at::Tensor read(Range rows) const override {
    Shape stored = with_rows(rows.size(), row_shape());
    if (is_reversed_) std::ranges::reverse(stored);
    at::Tensor values = at::empty(stored, dtype_);
    const std::vector<hsize_t> count(stored.begin(), stored.end());
    std::vector<hsize_t> start(count.size());
    (is_reversed_ ? start.back() : start.front()) = rows.begin;
    const std::scoped_lock lock(hdf5_mutex);
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    const Hdf5Id in_file(H5Dget_space(*dataset_));
    const Hdf5Id in_memory(H5Screate_simple(static_cast<int>(count.size()), count.data(), nullptr));
    if (H5Sselect_hyperslab(*in_file, H5S_SELECT_SET, start.data(), nullptr, count.data(),
                            nullptr) < 0 ||
        H5Dread(*dataset_, memory_type_, *in_memory, *in_file, H5P_DEFAULT, values.data_ptr()) <
            0) {
      refuse("can't read row {} of {}: it is damaged, or compressed with a filter other than gzip",
             rows.begin, name());
    }
    for (const char* mark : {"_FillValue", "missing_value"}) {
      const auto missing = number_attribute(*dataset_, mark);
      if (missing && values.is_floating_point()) values.masked_fill_(values == *missing, NAN);
    }
    if (is_packed()) values.mul_(scale_.value_or(1)).add_(offset_.value_or(0));
    if (!is_reversed_) return values;
    Shape axes(stored.size());
    std::iota(axes.rbegin(), axes.rend(), 0);
    return values.permute(axes).contiguous();
  }

 private:
  std::string name() const { return files_[0]->path().string() + ":" + key_; }
  /// As netCDF stores fractions in small integers.
  bool is_packed() const { return scale_ || offset_; }

  std::vector<FilePtr> files_;
  std::string key_;
  Hdf5Id dataset_;
  bool is_reversed_;  ///< MATLAB stores the axes last to first.
  std::optional<double> scale_;
  std::optional<double> offset_;
  Shape shape_;
  at::ScalarType dtype_ = at::kLong;
  hid_t memory_type_ = H5T_NATIVE_INT64;
};

}  // namespace
#endif

std::unique_ptr<Source> open_hdf5(const FilePtr& file, const Location& location,
                                  [[maybe_unused]] const ReadRequest& request) {
  // A block of the writer's own may come before the signature.
  for (int64_t start = 0; file->text_at(start, 8) != "\x89HDF\r\n\x1a\n";
       start = std::max<int64_t>(512, 2 * start)) {
    if (start >= file->size()) return nullptr;
  }
#ifdef DROPCAST_HAS_HDF5
  const std::scoped_lock lock(hdf5_mutex);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
  without_locks(*access);
  const Hdf5Id opened(H5Fopen(location.path.c_str(), H5F_ACC_RDONLY, *access));
  if (*opened < 0)
    refuse("{} is cut short, damaged, or still open for writing", location.path.string());
  const Location relative{location.path,
                          location.key.substr(location.key.starts_with('/') ? 1 : 0)};
  return std::make_unique<Hdf5Array>(file, *opened,
                                     choose_key(list_datasets(*opened), relative, request));
#else
  refuse("{} is an HDF5 file, and this dropcast was built without HDF5", location.path.string());
#endif
}

}  // namespace dropcast

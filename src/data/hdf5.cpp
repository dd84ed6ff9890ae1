#include "data/formats.h"
#include "support/errors.h"

#ifdef DROPCAST_HAS_HDF5
#include <hdf5.h>

#include <mutex>
#endif

namespace dropcast {

#ifdef DROPCAST_HAS_HDF5
namespace {

/// The library is not thread-safe as a rule.
std::mutex hdf5_mutex;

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

std::vector<std::string> list_datasets(hid_t file) {
  std::vector<std::string> names;
  const auto add = [](hid_t /*root*/, const char* name, const H5O_info2_t* info,
                      void* list) -> herr_t {
    if (info->type == H5O_TYPE_DATASET)
      static_cast<std::vector<std::string>*>(list)->emplace_back(name);
    return 0;
  };
  H5Ovisit3(file, H5_INDEX_NAME, H5_ITER_INC, add, &names, H5O_INFO_BASIC);
  return names;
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
      : file_(std::move(file)), key_(std::move(key)), dataset_(open_dataset(opened, key_)) {
    const Hdf5Id space(H5Dget_space(*dataset_));
    std::vector<hsize_t> sizes(std::max(H5Sget_simple_extent_ndims(*space), 0));
    H5Sget_simple_extent_dims(*space, sizes.data(), nullptr);
    shape_.assign(sizes.begin(), sizes.end());
    const Hdf5Id type(H5Dget_type(*dataset_));
    const size_t n_bytes = H5Tget_size(*type);
    const H5T_class_t kind = H5Tget_class(*type);
    if (kind == H5T_FLOAT) {
      std::tie(dtype_, memory_type_) = n_bytes > 4 ? std::pair(at::kDouble, H5T_NATIVE_DOUBLE)
                                                   : std::pair(at::kFloat, H5T_NATIVE_FLOAT);
    } else if (kind == H5T_INTEGER && n_bytes == 1 && H5Tget_sign(*type) == H5T_SGN_NONE) {
      std::tie(dtype_, memory_type_) = std::pair(at::kByte, H5T_NATIVE_UINT8);
    } else if (kind != H5T_INTEGER && kind != H5T_ENUM) {
      refuse("{}:{} does not hold plain numbers", file_->path().string(), key_);
    }
    double n_per_row = 1;
    for (size_t axis = 1; axis < sizes.size(); ++axis)
      n_per_row *= static_cast<double>(sizes[axis]);
    if (n_per_row > 1e10)
      refuse("{}:{} claims rows of {:g} values; the limit is 1e+10", file_->path().string(), key_,
             n_per_row);
  }

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return dtype_; }
  std::string digest() const override { return file_->digest() + key_; }

  at::Tensor read(Range rows) const override {
    at::Tensor values = at::empty(with_rows(rows.size(), row_shape()), dtype_);
    const std::vector<hsize_t> count(values.sizes().begin(), values.sizes().end());
    std::vector<hsize_t> start(count.size());
    start[0] = rows.begin;
    const std::scoped_lock lock(hdf5_mutex);
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    const Hdf5Id in_file(H5Dget_space(*dataset_));
    const Hdf5Id in_memory(H5Screate_simple(static_cast<int>(count.size()), count.data(), nullptr));
    if (H5Sselect_hyperslab(*in_file, H5S_SELECT_SET, start.data(), nullptr, count.data(),
                            nullptr) < 0 ||
        H5Dread(*dataset_, memory_type_, *in_memory, *in_file, H5P_DEFAULT, values.data_ptr()) <
            0) {
      refuse(
          "can't read row {} of {}:{}: it is damaged, or compressed with a filter other than gzip",
          rows.begin, file_->path().string(), key_);
    }
    return values;
  }

 private:
  FilePtr file_;
  std::string key_;
  Hdf5Id dataset_;
  Shape shape_;
  at::ScalarType dtype_ = at::kLong;
  hid_t memory_type_ = H5T_NATIVE_INT64;
};

}  // namespace
#endif

std::unique_ptr<Source> open_hdf5(const FilePtr& file, const Location& location,
                                  [[maybe_unused]] const ReadRequest& request) {
  // MATLAB puts a block of its own before the signature.
  if (file->text_at(0, 4) != "\x89HDF" && file->text_at(512, 4) != "\x89HDF") return nullptr;
#ifdef DROPCAST_HAS_HDF5
  const std::scoped_lock lock(hdf5_mutex);
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  const Hdf5Id access(H5Pcreate(H5P_FILE_ACCESS));
  H5Pset_file_locking(*access, true, /*ignore_when_disabled=*/true);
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

// Images in torchvision's order, with its resizing and cropping.

#include <boost/algorithm/string/case_conv.hpp>
#include <cmath>
#include <set>

#include "data/file_rows.h"
#include "data/formats.h"
#include "data/image_decode.h"
#include "data/mask_names.h"
#include "support/errors.h"

namespace dropcast {
namespace {

namespace fs = std::filesystem;

struct Listing {
  fs::path root;
  std::vector<std::string> names;  ///< Relative to the root.
  std::vector<std::string> classes;
  Shape labels;
};

/// The images and the subfolders in one folder, each sorted. Hidden ones are passed over.
std::pair<std::set<std::string>, std::set<std::string>> list_folder(const fs::path& folder) {
  static const std::set<std::string> readable = {".jpg", ".jpeg", ".png"};
  static const std::set<std::string> unreadable = {".bmp", ".ppm",  ".pgm",
                                                   ".tif", ".tiff", ".webp"};
  std::set<std::string> images;
  std::set<std::string> folders;
  for (const auto& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    const std::string type = boost::to_lower_copy(entry.path().extension().string());
    if (name.starts_with('.') || name == "__MACOSX") continue;
    if (entry.is_directory()) {
      folders.insert(name);
    } else if (readable.contains(type)) {
      images.insert(name);
    } else if (unreadable.contains(type)) {  // torchvision would count it as a row.
      refuse("the image {} is neither JPEG nor PNG. Convert it", entry.path().string());
    }
  }
  return {images, folders};
}

void find_images(const fs::path& root, const std::string& folder,
                 std::map<std::string, std::set<std::string>>& found) {
  const auto [images, folders] = list_folder(root / folder);
  if (!images.empty()) found[folder] = images;
  for (const std::string& inner : folders) find_images(root, fs::path(folder) / inner, found);
}

Listing list_images(const fs::path& root) {
  const auto [loose, folders] = list_folder(root);
  Listing listing{root, {}, {}, {}};
  for (const std::string& name : folders) {
    std::map<std::string, std::set<std::string>> found;
    find_images(root, name, found);
    for (const auto& [folder, images] : found) {
      for (const std::string& image : images) listing.names.push_back(fs::path(folder) / image);
    }
    listing.labels.resize(listing.names.size(), std::ssize(listing.classes));
    listing.classes.push_back(name);
  }
  if (listing.names.empty() && loose.empty())
    refuse("the folder {} holds no JPEG or PNG images, and no NIfTI files", root.string());
  // Beside folders of classes, a loose image is a stray, as it is to torchvision.
  if (loose.size() > listing.names.size() && !listing.names.empty()) {
    refuse("{} holds images both loose and in subfolders. Keep one kind", root.string());
  }
  return listing.names.empty() ? Listing{root, {loose.begin(), loose.end()}, {}, {}} : listing;
}

/// Each image's class: its folder's place among `class_names` if they name every folder, and else
/// among the folders.
std::unique_ptr<Source> labels_of(const Listing& listing,
                                  const std::vector<std::string>& class_names) {
  Shape numbers;
  for (const std::string& folder : listing.classes) {
    if (std::ranges::count(class_names, folder) != 1)
      return wrap_tensor(at::tensor(listing.labels), listing.classes);
    numbers.push_back(std::ranges::find(class_names, folder) - class_names.begin());
  }
  return wrap_tensor(pick_rows(at::tensor(numbers), at::tensor(listing.labels)));
}

/// PIL adds up the step, and its rounding decides where a centre lies on the edge of two pixels.
at::Tensor nearest_pixels(int64_t n_from, int64_t n_to) {
  const double step = static_cast<double>(n_from) / static_cast<double>(n_to);
  Shape places(n_to);
  double centre = step / 2;
  for (int64_t& place : places) place = static_cast<int64_t>(std::exchange(centre, centre + step));
  return at::tensor(places);
}

class Images final : public FileRows {
 public:
  Images(Listing listing, const ReadRequest& request)
      : FileRows(listing.names),
        listing_(std::move(listing)),
        settings_(request.settings),
        is_mask_(request.role == "labels"),
        is_grey_(request.n_channels == 1) {
    shape_ = with_rows(std::ssize(listing_.names), load(0).sizes());
  }

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return is_mask_ ? at::kByte : at::kFloat; }

  at::Tensor read(Range rows) const override {
    at::Tensor batch = at::empty(with_rows(rows.size(), row_shape()), dtype());
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      const at::Tensor image = load(row);
      if (image.sizes() != row_shape()) {
        refuse(
            "the image {} comes to {}, and the first to {}. Give --resize and --crop, or for a "
            "segmentation --window or --cases",
            path_of(row).string(), shape_text(image.sizes()), shape_text(row_shape()));
      }
      write(image, batch[row - rows.begin]);
    }
    return batch;
  }

  at::Tensor read_case(int64_t row) const override {
    const at::Tensor image = load(row);
    at::Tensor values = at::empty(image.sizes(), dtype());
    write(image, values);
    return values;
  }

 private:
  fs::path path_of(int64_t row) const override { return listing_.root / listing_.names[row]; }
  std::string content_digest(int64_t row) const override { return digest_of(open(row).bytes); }

  EncodedImage open(int64_t row) const {
    const File file = File::read(listing_.root / listing_.names[row], "image");
    return {file.path().string(), file.text_at(0, file.size())};
  }

  void write(const at::Tensor& image, const at::Tensor& target) const {
    if (is_mask_) {
      target.copy_(image);
    } else {
      write_scaled(image, target.data_ptr<float>());
    }
  }

  /// One pass, where ATen would take one to convert and one to divide.
  void write_scaled(const at::Tensor& image, float* output) const {
    std::array<float, 256> levels{};
    for (size_t i = 0; i < levels.size(); ++i)
      levels[i] = static_cast<float>(i) / static_cast<float>(settings_.input_scale.value_or(255));
    const int64_t width = image.size(2);
    const int64_t step = image.stride(2);
    for (int64_t line = 0; line < image.size(0) * image.size(1); ++line) {
      const uint8_t* pixels = image.const_data_ptr<uint8_t>() +
                              line / image.size(1) * image.stride(0) +
                              line % image.size(1) * image.stride(1);
      for (int64_t x = 0; x < width; ++x) *output++ = levels[pixels[x * step]];
    }
  }

  /// uint8 [channels, height, width].
  at::Tensor load(int64_t row) const {
    const EncodedImage file = open(row);
    note_content(row, digest_of(file.bytes));
    at::Tensor image =
        (is_mask_ ? decode_mask(file) : decode_colours(file)).unsqueeze(0).permute({0, 3, 1, 2});
    if (!is_mask_ && is_grey_) {  // As PIL's convert("L").
      const at::Tensor weights = at::tensor({19595, 38470, 7471}).view({3, 1, 1});
      image = at::bitwise_right_shift((image * weights).sum(1, true) + 0x8000, 16).to(at::kByte);
    }
    return crop(resize(image, file))[0];
  }

  at::Tensor resize(const at::Tensor& image, const EncodedImage& file) const {
    const Shape& wanted = settings_.resize;
    if (wanted.empty()) return image;
    const int64_t shorter = std::min(image.size(2), image.size(3));
    const Shape size = wanted.size() == 2 ? wanted
                                          : Shape{wanted[0] * image.size(2) / shorter,
                                                  wanted[0] * image.size(3) / shorter};
    if (size[0] * size[1] > int64_t{1} << 28)
      refuse("the image {} is too narrow to resize", file.name);
    if (image.sizes().slice(2) == size) return image;
    if (is_mask_) {
      return image.index_select(2, nearest_pixels(image.size(2), size[0]))
          .index_select(3, nearest_pixels(image.size(3), size[1]));
    }
    return settings_.interpolation == "bicubic" ? at::_upsample_bicubic2d_aa(image, size, false)
                                                : at::_upsample_bilinear2d_aa(image, size, false);
  }

  at::Tensor crop(at::Tensor image) const {
    for (int64_t axis = 2; axis < 4 && !settings_.crop.empty(); ++axis) {
      const int64_t size = axis == 2 ? settings_.crop.front() : settings_.crop.back();
      const int64_t spare = image.size(axis) - size;
      // Python rounds a half to the even number.
      if (spare >= 0) image = image.narrow(axis, std::lrint(static_cast<double>(spare) / 2), size);
      if (spare < 0)
        image = at::constant_pad_nd(image.transpose(axis, 3), {-spare / 2, (1 - spare) / 2})
                    .transpose(axis, 3);
    }
    return image;
  }

  Listing listing_;
  ReadSettings settings_;
  bool is_mask_;
  bool is_grey_;
  Shape shape_;
};

}  // namespace

std::unique_ptr<Source> open_image(const FilePtr& file, const Location& location,
                                   const ReadRequest& request) {
  if (!is_image(*file)) return nullptr;
  return std::make_unique<Images>(
      Listing{location.path.parent_path(), {location.path.filename()}, {}, {}}, request);
}

std::unique_ptr<Source> open_image_folder(const Location& location, const ReadRequest& request) {
  Listing listing;
  try {
    listing = list_images(location.path);
  } catch (const fs::filesystem_error& error) {
    refuse("can't list {}: {}", error.path1().string(), error.code().message());
  }
  if (request.has_pixel_labels && request.image_names.size() == listing.names.size())
    listing.names = pair_masks(request.image_names, listing.names);
  if (request.role != "labels" || request.has_pixel_labels)
    return std::make_unique<Images>(std::move(listing), request);
  if (listing.classes.empty())
    refuse("{} gives no labels: it needs a subfolder for each class", location.path.string());
  return labels_of(listing, request.class_names);
}

}  // namespace dropcast

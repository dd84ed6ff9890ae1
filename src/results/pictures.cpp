#include "results/pictures.h"

#include <png.h>

#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>

#include "results/chart.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// uint8 [height, width, 3].
at::Tensor to_thumbnail(at::Tensor row) {
  constexpr double kMostPixels = 112;
  if (row.dim() == 2) row = row.unsqueeze(0);
  const double scale =
      std::min(1.0, kMostPixels / static_cast<double>(std::max(row.size(1), row.size(2))));
  const auto size = [&](int64_t axis) {
    return std::max(1L, std::lround(scale * static_cast<double>(row.size(axis))));
  };
  row = at::adaptive_avg_pool2d(row.to(at::kFloat), {size(1), size(2)});
  row = row - row.min();
  return (row * 255 / row.max().clamp_min(1e-30))
      .expand({3, -1, -1})
      .permute({1, 2, 0})
      .round()
      .to(at::kByte);
}

/// Of colours, or with a palette of indices into it.
std::string to_png(const at::Tensor& pixels, const at::Tensor& palette = {}) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.height = pixels.size(0);
  image.width = pixels.size(1);
  image.format = palette.defined() ? PNG_FORMAT_RGB_COLORMAP : PNG_FORMAT_RGB;
  image.colormap_entries = palette.defined() ? palette.size(0) : 0;
  image.flags = PNG_IMAGE_FLAG_FAST;
  png_alloc_size_t n_bytes = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(n_bytes, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &n_bytes, 0, pixels.const_data_ptr(), 0,
                                palette.defined() ? palette.const_data_ptr() : nullptr) == 0) {
    fail("can't make a picture: {}", image.message);
  }
  bytes.resize(n_bytes);
  return bytes;
}

}  // namespace

bool is_picture(const at::Tensor& row) {
  const bool has_channels = row.dim() == 3 && (row.size(0) == 1 || row.size(0) == 3);
  return (row.dim() == 2 || has_channels) && row.is_floating_point() &&
         std::min(row.size(-2), row.size(-1)) >= 8;
}

at::Tensor class_colours() {
  at::Tensor colours = at::zeros({256, 3}, at::kByte);
  for (size_t i = 1; i < 256; ++i) {
    const int64_t code =
        std::stol(std::string(kColours.at((i - 1) % kColours.size())).substr(1), nullptr, 16);
    // Each round through the colours turns their channels, and each third one darkens them.
    const size_t round = (i - 1) / kColours.size();
    for (size_t channel = 0; channel < 3; ++channel) {
      const int64_t level = code >> (16 - 8 * ((channel + round) % 3)) & 255;
      colours.data_ptr<uint8_t>()[3 * i + channel] = level * 4 / (4 + round / 3);
    }
  }
  return colours;
}

std::string classes_png(const at::Tensor& classes) { return to_png(classes, class_colours()); }

at::Tensor to_thumbnails(const at::Tensor& rows) {
  return at::stack(collect(rows.unbind(), to_thumbnail));
}

void store_thumbnails(ArrayStore& store, const at::Tensor& pixels) {
  store.create(kThumbnails, pixels.sizes().vec(), at::kByte);
  store.write(kThumbnails, 0, pixels);
}

std::vector<std::string> thumbnail_urls(const ArrayStore& store) {
  namespace iterators = boost::archive::iterators;
  using Base64 = iterators::base64_from_binary<iterators::transform_width<const char*, 6, 8>>;
  std::vector<std::string> urls;
  for (int64_t i = 0; store.has(kThumbnails) && i < store[kThumbnails].n_rows(); ++i) {
    const std::string png = to_png(store[kThumbnails].read({i, i + 1})[0]);
    urls.push_back("data:image/png;base64," +
                   std::string(Base64(png.data()), Base64(png.data() + png.size())));
  }
  return urls;
}

}  // namespace dropcast

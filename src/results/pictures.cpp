#include "results/pictures.h"

#include <png.h>

#include <boost/archive/iterators/base64_from_binary.hpp>
#include <boost/archive/iterators/transform_width.hpp>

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

std::string to_png(const at::Tensor& pixels) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.height = pixels.size(0);
  image.width = pixels.size(1);
  image.format = PNG_FORMAT_RGB;
  png_alloc_size_t n_bytes = PNG_IMAGE_PNG_SIZE_MAX(image);
  std::string bytes(n_bytes, '\0');
  if (png_image_write_to_memory(&image, bytes.data(), &n_bytes, 0, pixels.const_data_ptr(), 0,
                                nullptr) == 0) {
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

void store_thumbnails(ArrayStore& store, const at::Tensor& rows) {
  const at::Tensor pixels = at::stack(collect(rows.unbind(), to_thumbnail));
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

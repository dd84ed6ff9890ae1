#include "data/image_decode.h"

#include <c10/util/ScopeExit.h>
#include <png.h>

#include <cstdio>

// These need <cstdio>, and this order.
// clang-format off
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include "support/errors.h"

namespace dropcast {
namespace {

bool is_png(std::string_view bytes) { return bytes.starts_with("\x89PNG"); }

[[noreturn]] void refuse_image(const EncodedImage& file, std::string_view cause) {
  refuse("the image {} is corrupt: {}", file.name, cause);
}

at::Tensor new_pixels(const EncodedImage& file, int64_t height, int64_t width, int64_t n_channels) {
  constexpr int64_t kMostPixels = 1 << 28;
  // Neither format packs pixels as tightly as this.
  constexpr int64_t kMostPerByte = 10'000;
  if (height * width > std::min(kMostPixels, std::ssize(file.bytes) * kMostPerByte)) {
    refuse(
        "the image {} claims {} x {} pixels, more than its bytes can hold or than the limit of {}",
        file.name, width, height, kMostPixels);
  }
  return at::empty({height, width, n_channels}, at::kByte);
}

std::vector<uint8_t*> lines_of(const at::Tensor& pixels) {
  std::vector<uint8_t*> lines(pixels.size(0));
  for (int64_t y = 0; y < pixels.size(0); ++y)
    lines[y] = pixels.data_ptr<uint8_t>() + y * pixels.stride(0);
  return lines;
}

/// The handlers throw, as libpng's do below.
at::Tensor decode_jpeg(const EncodedImage& file) {
  const std::string& bytes = file.bytes;
  jpeg_error_mgr errors{};
  jpeg_decompress_struct jpeg{};
  jpeg.err = jpeg_std_error(&errors);
  const EncodedImage* source = &file;
  jpeg.client_data = static_cast<void*>(&source);
  errors.error_exit = [](j_common_ptr self) {
    std::array<char, JMSG_LENGTH_MAX> message{};
    self->err->format_message(self, message.data());
    refuse_image(**static_cast<const EncodedImage**>(self->client_data), message.data());
  };
  // Like PIL, it lets oddities pass, but not an image whose end is missing.
  errors.emit_message = [](j_common_ptr self, int /*level*/) {
    if (self->err->msg_code == JWRN_JPEG_EOF) self->err->error_exit(self);
  };
  jpeg_create_decompress(&jpeg);
  const auto destroy = c10::make_scope_exit([&] { jpeg_destroy_decompress(&jpeg); });
  jpeg_mem_src(&jpeg, reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size());
  jpeg_read_header(&jpeg, TRUE);
  const bool is_cmyk = jpeg.out_color_space == JCS_CMYK;
  if (!is_cmyk) jpeg.out_color_space = JCS_RGB;
  at::Tensor pixels = new_pixels(file, jpeg.image_height, jpeg.image_width, is_cmyk ? 4 : 3);
  std::vector<uint8_t*> lines = lines_of(pixels);
  jpeg_start_decompress(&jpeg);
  while (jpeg.output_scanline < jpeg.output_height) {
    jpeg_read_scanlines(&jpeg, &lines[jpeg.output_scanline],
                        jpeg.output_height - jpeg.output_scanline);
  }
  if (!is_cmyk) return pixels;
  // JPEG stores the inks inverted.
  return (pixels.narrow(2, 0, 3).to(at::kFloat) * pixels.narrow(2, 3, 1) / 255)
      .round()
      .to(at::kByte);
}

/// libpng's handlers must not return. Its code has no state to clean up but what is destroyed here,
/// so they throw.
at::Tensor decode_png(const EncodedImage& file, bool is_mask) {
  struct Input {
    const EncodedImage& file;
    size_t position;
  } input{file, 0};
  const auto on_error = [](png_structp png, const char* message) {
    refuse_image(static_cast<Input*>(png_get_error_ptr(png))->file, message);
  };
  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, &input, on_error,
                                           [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
  const auto destroy = c10::make_scope_exit([&] { png_destroy_read_struct(&png, &info, nullptr); });
  png_set_read_fn(png, &input, [](png_structp self, png_bytep data, size_t n_bytes) {
    auto& from = *static_cast<Input*>(png_get_io_ptr(self));
    std::fill_n(data, n_bytes, 0);
    const size_t n_read =
        from.file.bytes.copy(reinterpret_cast<char*>(data), n_bytes, from.position);
    from.position += n_read;
    if (n_read == n_bytes) return;
    // Like PIL, it takes a file that has all its pixels, and ends within a checksum after them.
    if ((png_get_io_state(self) & PNG_IO_CHUNK_CRC) == 0) png_error(self, "it is cut short");
    png_set_crc_action(self, PNG_CRC_QUIET_USE, PNG_CRC_NO_CHANGE);
  });
  png_set_crc_action(png, PNG_CRC_ERROR_QUIT, PNG_CRC_ERROR_QUIT);
  png_read_info(png, info);
  if (png_get_bit_depth(png, info) == 16 &&
      (is_mask || png_get_color_type(png, info) == PNG_COLOR_TYPE_GRAY)) {
    refuse("the image {} has 16-bit grey values, whose range is not guessed. Save them as an array",
           file.name);
  }
  if (is_mask) {
    png_set_packing(png);
  } else {
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
  }
  png_set_strip_alpha(png);
  png_set_interlace_handling(png);
  png_read_update_info(png, info);
  at::Tensor pixels = new_pixels(file, png_get_image_height(png, info),
                                 png_get_image_width(png, info), png_get_channels(png, info));
  png_read_image(png, lines_of(pixels).data());
  return pixels;
}

}  // namespace

bool is_image(const File& file) {
  return is_png(file.text_at(0, 4)) || file.text_at(0, 3) == "\xFF\xD8\xFF";
}

at::Tensor decode_colours(const EncodedImage& file) {
  return is_png(file.bytes) ? decode_png(file, false) : decode_jpeg(file);
}

at::Tensor decode_mask(const EncodedImage& file) {
  at::Tensor mask = is_png(file.bytes) ? decode_png(file, true) : at::Tensor();
  if (!mask.defined() || mask.size(2) != 1)
    refuse("the mask {} must be a grey or palette PNG of class numbers", file.name);
  return mask;
}

}  // namespace dropcast

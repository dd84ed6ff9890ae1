#include "data/nifti.h"

#include <zlib.h>

#include "support/errors.h"

namespace dropcast {
namespace {

using HeaderFields = std::map<std::string, std::vector<double>>;

struct HeaderField {
  std::string name;
  int64_t count;
  /// In NIfTI 1, then in NIfTI 2.
  std::array<int64_t, 2> offsets;
  std::array<at::ScalarType, 2> dtypes;
};

const std::vector<HeaderField> kHeaderFields = {
    {"sizeof_hdr", 1, {0, 0}, {at::kInt, at::kInt}},
    {"dim", 8, {40, 16}, {at::kShort, at::kLong}},
    {"datatype", 1, {70, 12}, {at::kShort, at::kShort}},
    {"bitpix", 1, {72, 14}, {at::kShort, at::kShort}},
    {"pixdim", 8, {76, 104}, {at::kFloat, at::kDouble}},
    {"vox_offset", 1, {108, 168}, {at::kFloat, at::kLong}},
    {"scl", 2, {112, 176}, {at::kFloat, at::kDouble}},
    {"xyzt_units", 1, {123, 500}, {at::kByte, at::kInt}},
    {"qform_code", 1, {252, 344}, {at::kShort, at::kInt}},
    {"sform_code", 1, {254, 348}, {at::kShort, at::kInt}},
    {"quatern", 6, {256, 352}, {at::kFloat, at::kDouble}},
    {"srow", 12, {280, 400}, {at::kFloat, at::kDouble}}};
constexpr std::array<int64_t, 2> kHeaderBytes = {348, 540};
constexpr std::array<size_t, 2> kMagicOffsets = {344, 4};
constexpr int64_t kExtensionBytes = 4;
constexpr int64_t kZlibPieceBytes = 1 << 20;

const std::map<double, at::ScalarType> kNiftiTypes = {
    {2, at::kByte},    {4, at::kShort},    {8, at::kInt},      {16, at::kFloat},
    {64, at::kDouble}, {256, at::kChar},   {512, at::kUInt16}, {768, at::kUInt32},
    {1024, at::kLong}, {1280, at::kUInt64}};

/// The bytes of a file from its start, inflated if it is gzipped.
class Inflated {
 public:
  explicit Inflated(const File& file) : file_(gzopen(file.path().c_str(), "rb"), gzclose) {
    if (!file_) refuse("can't read {}", file.path().string());
  }

  /// Gives how many there were.
  int64_t read(void* data, int64_t n_bytes) const {
    return static_cast<int64_t>(gzfread(data, 1, n_bytes, file_.get()));
  }
  void skip(int64_t n_bytes) const { gzseek(file_.get(), n_bytes, SEEK_CUR); }
  bool is_plain() const { return gzdirect(file_.get()) == 1; }
  /// The checksum comes last.
  bool ends_well() const {
    std::array<char, 4096> rest{};
    while (!is_plain() && read(rest.data(), rest.size()) > 0) continue;
    int error = Z_OK;
    gzerror(file_.get(), &error);
    return error == Z_OK;
  }

 private:
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

struct RawHeader {
  std::string bytes = std::string(kHeaderBytes[1], '\0');
  int version = 0;  ///< Or 0 for another format.
  bool is_big_endian = false;

  explicit RawHeader(const Inflated& file) {
    const int64_t n_read = file.read(bytes.data(), std::ssize(bytes));
    uint32_t size = 0;
    std::memcpy(&size, bytes.data(), sizeof size);
    is_big_endian = size > 0xFFFF;
    if (is_big_endian) size = __builtin_bswap32(size);
    for (const int i : {0, 1}) {
      if (size == kHeaderBytes[i] && n_read >= 4) version = i + 1;
    }
  }

  HeaderFields fields() const {
    HeaderFields all;
    for (const HeaderField& field : kHeaderFields) {
      const at::Tensor values = at::empty({field.count}, field.dtypes[version - 1]);
      std::memcpy(values.data_ptr(), &bytes[field.offsets[version - 1]], values.nbytes());
      if (is_big_endian) swap_bytes(values);
      const at::Tensor wide = values.to(at::kDouble);
      all[field.name].assign(wide.data_ptr<double>(), wide.data_ptr<double>() + field.count);
    }
    return all;
  }

  static void swap_bytes(const at::Tensor& values) {
    const int64_t size = values.element_size();
    auto* item = static_cast<char*>(values.data_ptr());
    for (int64_t i = values.numel(); i > 0; --i, item += size) std::reverse(item, item + size);
  }
};

at::Tensor rotation_of(const std::vector<double>& quaternion) {
  const auto [b, c, d] = std::array{quaternion[0], quaternion[1], quaternion[2]};
  // What is left for `a` of a half turn is only rounding.
  constexpr double kLeastSquare = 3 * std::numeric_limits<float>::epsilon();
  const double left = 1 - b * b - c * c - d * d;
  const double a = std::abs(left) < kLeastSquare ? 0 : std::sqrt(left);
  const at::Tensor cross = at::tensor({0.0, -d, c, d, 0.0, -b, -c, b, 0.0}).view({3, 3});
  return at::eye(3, at::kDouble) +
         (a * cross + cross.mm(cross)) * (2 / (a * a + b * b + c * c + d * d));
}

/// The sform, else the qform, else the spacing about the volume's centre.
at::Tensor affine_of(const HeaderFields& fields, const Shape& shape) {
  const auto is_set = [&](const char* code) {
    return fields.at(code)[0] >= 1 && fields.at(code)[0] <= 5;
  };
  const at::Tensor affine = at::eye(4, at::kDouble);
  const at::Tensor top = affine.slice(0, 0, 3);
  at::Tensor spacing = at::tensor(fields.at("pixdim")).slice(0, 1, 4).abs();
  spacing.masked_fill_(spacing == 0, 1);
  if (is_set("sform_code")) {
    top.copy_(at::tensor(fields.at("srow")).view({3, 4}));
  } else if (is_set("qform_code")) {
    if (fields.at("pixdim")[0] == -1) spacing[2].neg_();
    top.slice(1, 0, 3).copy_(rotation_of(fields.at("quatern")) * spacing);
    top.select(1, 3).copy_(at::tensor(fields.at("quatern")).slice(0, 3));
  } else {
    spacing.slice(0, static_cast<int64_t>(fields.at("dim")[0])).fill_(1);
    spacing[0].neg_();
    top.diagonal().copy_(spacing);
    top.select(1, 3).copy_(spacing * (1 - at::tensor(shape)) / 2);
  }
  return affine;
}

void read_sizes(const std::vector<double>& dim, const std::string& path, NiftiHeader& header) {
  if (dim[0] < 1 || dim[0] > 7) refuse("{} is damaged: it has {} axes", path, dim[0]);
  std::vector<double> sizes(dim.begin() + 1, dim.begin() + 1 + static_cast<int>(dim[0]));
  const std::string text = fmt::format("[{}]", fmt::join(sizes, ", "));
  if (std::ranges::min(sizes) < 1) refuse("{} is damaged or empty: its shape is {}", path, text);
  if (std::reduce(sizes.begin(), sizes.end(), 1.0, std::multiplies()) > kMostVoxels)
    refuse("{} has the shape {}, and the limit is {:.0f} values", path, text, kMostVoxels);
  sizes.resize(7, 1);
  if (std::count(sizes.begin() + 3, sizes.end(), 1) < 3)
    refuse("{} has the shape {}: more than three axes and one of channels", path, text);
  header.space.shape.assign(sizes.begin(), sizes.begin() + 3);
  header.n_channels = std::llround(*std::max_element(sizes.begin() + 3, sizes.end()));
}

int64_t count_values(const NiftiHeader& header) {
  return header.n_channels * c10::multiply_integers(header.space.shape);
}

HeaderFields fields_to_write(const VoxelSpace& space, int64_t n_channels, at::ScalarType dtype) {
  HeaderFields fields = space.fields;
  if (fields.empty()) {
    const at::Tensor numbers = at::cat({space.spacing(), space.affine.flatten()});
    const double* number = numbers.const_data_ptr<double>();
    fields = {{"dim", {3}},
              {"pixdim", {1, number[0], number[1], number[2]}},
              {"srow", {number + 3, number + 15}},
              {"sform_code", {2}}};
  }
  const double n_axes = n_channels > 0 ? 4 : std::min(fields["dim"][0], 3.0);
  fields["dim"] = {n_axes};
  for (const int64_t size : {space.shape[0], space.shape[1], space.shape[2], n_channels})
    fields["dim"].push_back(static_cast<double>(std::max<int64_t>(size, 1)));
  fields["pixdim"].resize(4);
  for (const char* name : {"dim", "pixdim"}) fields[name].resize(8, 1);
  for (const auto& [code, type] : kNiftiTypes) {
    if (type == dtype) fields["datatype"] = {code};
  }
  const auto n_bytes = static_cast<double>(kHeaderBytes.at(space.nifti_version - 1));
  fields["bitpix"] = {8.0 * static_cast<double>(c10::elementSize(dtype))};
  fields["sizeof_hdr"] = {n_bytes};
  fields["vox_offset"] = {n_bytes + kExtensionBytes};
  fields["scl"] = {1, 0};
  return fields;
}

}  // namespace

bool is_nifti(const File& file) {
  const RawHeader raw{Inflated(file)};
  if (raw.version == 0) return false;
  const std::string magic = raw.bytes.substr(kMagicOffsets.at(raw.version - 1), 3);
  if (magic == fmt::format("n+{}", raw.version)) return true;
  refuse(
      "{} begins as a NIfTI file does, but is damaged or is the header of a pair. Save it as .nii "
      "or .nii.gz",
      file.path().string());
}

NiftiHeader read_nifti_header(const File& file) {
  const std::string path = file.path().string();
  if (!is_nifti(file)) refuse("{} is damaged, or is no NIfTI file", path);
  const Inflated content(file);
  const RawHeader raw(content);
  HeaderFields fields = raw.fields();
  NiftiHeader header;
  header.is_big_endian = raw.is_big_endian;
  read_sizes(fields["dim"], path, header);
  if (!kNiftiTypes.contains(fields["datatype"][0]))
    refuse("{} has the datatype {}, which is no plain number", path, fields["datatype"][0]);
  header.dtype = kNiftiTypes.at(fields["datatype"][0]);

  constexpr double kMostInflation = 1032;
  const double room = static_cast<double>(file.size()) * (content.is_plain() ? 1 : kMostInflation);
  const double offset = fields["vox_offset"][0];
  const auto n_bytes = static_cast<double>(count_values(header) * c10::elementSize(header.dtype));
  if (!std::isfinite(offset) || offset < static_cast<double>(kHeaderBytes.at(raw.version - 1)) ||
      offset + n_bytes > room) {
    refuse("{} is cut short or damaged: it can't hold {:.0f} bytes from byte {:.0f} on", path,
           n_bytes, offset);
  }
  header.data_offset = static_cast<int64_t>(offset);
  if (const std::vector<double>& scale = fields["scl"]; std::isfinite(scale[0]) && scale[0] != 0) {
    if (!std::isfinite(scale[1])) refuse("{} is damaged: its intercept is {}", path, scale[1]);
    header.slope = scale[0];
    header.intercept = scale[1];
  }

  VoxelSpace& space = header.space;
  space.affine = affine_of(fields, space.shape);
  if (!space.affine.isfinite().all().item<bool>() || !std::isnormal(space.voxel_ml()))
    refuse("{} is damaged: its affine gives the voxels no place or no size", path);
  const int unit = static_cast<int>(fields["xyzt_units"][0]) & 7;
  space.unit_mm = std::array{1.0, 1e3, 1.0, 1e-3, 1.0, 1.0, 1.0, 1.0}.at(unit);
  fields["xyzt_units"] = {static_cast<double>(unit)};
  space.fields = std::move(fields);
  space.nifti_version = raw.version;
  return header;
}

at::Tensor read_nifti(const File& file, const NiftiHeader& header) {
  const Inflated content(file);
  content.skip(header.data_offset);
  at::Tensor values = at::empty({count_values(header)}, header.dtype);
  const auto n_bytes = static_cast<int64_t>(values.nbytes());
  if (content.read(values.data_ptr(), n_bytes) < n_bytes || !content.ends_well())
    refuse("{} is cut short or damaged", file.path().string());
  if (header.is_big_endian) RawHeader::swap_bytes(values);
  if (header.slope != 1 || header.intercept != 0) {
    const Tensors stored = values.split(kZlibPieceBytes);
    values = at::empty_like(values, at::kFloat);
    const Tensors scaled = values.split(kZlibPieceBytes);
    for (size_t i = 0; i < stored.size(); ++i)
      scaled[i].copy_(stored[i].to(at::kDouble) * header.slope + header.intercept);
  }
  const Shape& shape = header.space.shape;
  return values.view({-1, shape[2], shape[1], shape[0]}).permute({0, 3, 2, 1});
}

NiftiWriter::NiftiWriter(const std::filesystem::path& path, const VoxelSpace& space,
                         int64_t n_channels, at::ScalarType dtype)
    : file_(File::update(path)), dtype_(dtype) {
  file_.resize(0);
  const std::shared_ptr<z_stream> stream(new z_stream(), [](z_stream* ended) {
    deflateEnd(ended);
    delete ended;
  });
  // Floats seldom repeat, so a search for more than runs takes long and gains little.
  constexpr int kGzipWindow = 31;
  if (deflateInit2(stream.get(), 1, Z_DEFLATED, kGzipWindow, 9, Z_RLE) != Z_OK)
    throw std::bad_alloc();
  stream_ = stream;

  const int kind = space.nifti_version - 1;
  std::string header(kHeaderBytes.at(kind) + kExtensionBytes, '\0');
  const HeaderFields fields = fields_to_write(space, n_channels, dtype);
  for (const HeaderField& field : kHeaderFields) {
    if (!fields.contains(field.name)) continue;
    const at::Tensor values = at::tensor(fields.at(field.name)).to(field.dtypes.at(kind));
    std::memcpy(&header[field.offsets.at(kind)], values.const_data_ptr(), values.nbytes());
  }
  using namespace std::string_view_literals;
  const std::string_view magic = kind == 0 ? "n+1"sv : "n+2\0\r\n\032\n"sv;
  header.replace(kMagicOffsets.at(kind), magic.size(), magic);
  compress(header.data(), std::ssize(header), false);
}

void NiftiWriter::compress(const void* data, int64_t n_bytes, bool is_last) {
  auto* stream = static_cast<z_stream*>(stream_.get());
  std::vector<Bytef> piece(1 << 16);
  stream->next_in = static_cast<Bytef*>(const_cast<void*>(data));
  stream->avail_in = n_bytes;
  for (bool is_full = true; is_full; is_full = stream->avail_out == 0) {
    stream->next_out = piece.data();
    stream->avail_out = piece.size();
    deflate(stream, is_last ? Z_FINISH : Z_NO_FLUSH);
    const int64_t n_made = std::ssize(piece) - stream->avail_out;
    file_.write_at(n_written_, piece.data(), n_made);
    n_written_ += n_made;
  }
}

void NiftiWriter::append(const at::Tensor& values) {
  for (const at::Tensor& piece : values.to(dtype_).contiguous().view(-1).split(kZlibPieceBytes))
    compress(piece.const_data_ptr(), static_cast<int64_t>(piece.nbytes()), false);
}

void NiftiWriter::close() {
  compress(nullptr, 0, true);
  file_.sync();
}

}  // namespace dropcast

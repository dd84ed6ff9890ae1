#include "model/model.h"

#include <caffe2/serialize/inline_container.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <set>

#include "model/export_file.h"
#include "model/script_file.h"
#include "support/errors.h"
#include "support/file.h"

namespace dropcast {
namespace {

constexpr std::string_view kHowToSave =
    "Save the model itself with dropcast.export(model, example_inputs, path), or with "
    "torch.export.save(torch.export.export(model, example_inputs), path)";

std::unique_ptr<ModelFile> open_archive(const std::filesystem::path& path, at::Device device) {
  caffe2::serialize::PyTorchStreamReader archive(path.string());
  if (archive.hasRecord("models/model.json")) return open_export(archive, device);
  if (archive.hasRecord("constants.pkl")) {
    std::ifstream content(path, std::ios::binary);
    return open_script(content, device);
  }
  if (archive.hasRecord("data.pkl")) {
    refuse("{} was written by torch.save: a state_dict or a pickled module holds no graph. {}",
           path.string(), kHowToSave);
  }
  refuse("{} holds no exported graph. {}", path.string(), kHowToSave);
}

}  // namespace

Shape InputSpec::row_shape() const {
  Shape shape;
  for (const AxisSpec& axis : row_axes.value_or(std::vector<AxisSpec>{})) {
    shape.push_back(axis.is_fixed() ? axis.least : -1);
  }
  return shape;
}

std::unique_ptr<ModelFile> open_model(const std::filesystem::path& path, at::Device device) {
  const std::string start = File::read(path, "model").text_at(0, 9);
  if (start.empty()) refuse("the model file {} is empty", path.string());
  if (!start.starts_with("PK")) {
    const bool is_weights = start.starts_with('\x80') || start.ends_with('{');
    refuse("{} is {}not a torch.export or TorchScript file. {}", path.string(),
           is_weights ? "a state_dict or another pickle or safetensors file, " : "", kHowToSave);
  }
  try {
    return open_archive(path, device);
  } catch (const c10::OutOfMemoryError&) {
    refuse("the model {} is too large for the memory of {}", path.string(), device.str());
  } catch (const InputError&) {
    throw;
  } catch (const std::exception& error) {
    const std::string message = message_of(error);
    refuse("the model file {} is cut short, damaged, or from a PyTorch before 2.10: {}",
           path.string(), message.substr(0, message.find(". ")));
  }
}

std::unique_ptr<ModelFile> open_model(std::istream& content, at::Device device) {
  caffe2::serialize::PyTorchStreamReader archive(&content);
  if (archive.hasRecord("models/model.json")) return open_export(archive, device);
  return open_script(content.seekg(0), device);
}

std::unique_ptr<ModelFile> ModelFile::with_weights(const std::vector<std::string>& /*names*/,
                                                   const Tensors& /*values*/) const {
  fail("the weights of a {} file can't be replaced", format());
}

void check_allowed(const std::string& op_name) {
  static const std::set<std::string> touch_files = {"aten::from_file", "aten::save"};
  if (touch_files.contains(op_name)) {
    refuse("the model calls {}, which touches files; such a model is not run", op_name);
  }
  if (!op_name.starts_with("aten::") && !op_name.starts_with("prim::")) {
    refuse(
        "the model calls {}, which is not an ATen operation. Export it without custom, "
        "quantised or distributed operations",
        op_name);
  }
}

}  // namespace dropcast

// Tensors, and dicts, lists and tuples of them, as `torch.save` writes them.

#include <torch/csrc/jit/serialization/unpickler.h>

#include <deque>
#include <map>

#include "data/zip_archive.h"
#include "support/errors.h"

namespace dropcast {
namespace {

void name_tensors(const c10::IValue& value, const std::string& path, int depth,
                  std::map<std::string, at::Tensor>& tensors) {
  const auto descend = [&](const std::string& key, const c10::IValue& item) {
    if (depth < 8) name_tensors(item, path.empty() ? key : path + "." + key, depth + 1, tensors);
  };
  if (value.isTensor()) {
    tensors[path] = value.toTensor();
  } else if (value.isGenericDict()) {
    for (const auto& entry : value.toGenericDict()) {
      descend(entry.key().isString() ? entry.key().toStringRef() : c10::str(entry.key()),
              entry.value());
    }
  } else if (value.isList() || value.isTuple()) {
    const auto items =
        value.isList() ? value.toListRef().vec() : value.toTupleRef().elements().vec();
    for (size_t i = 0; i < items.size(); ++i) descend(std::to_string(i), items[i]);
  }
}

/// The tensors hold no numbers: the address of each one's storage is that of its name in `records`.
std::map<std::string, at::Tensor> read_outline(const Bytes& pickle,
                                               std::deque<std::string>& records) {
  // Rebuilding these would read their numbers.
  const std::string text = pickle.text_at(0, pickle.size);
  if (text.find("_rebuild_sparse") != std::string::npos ||
      text.find("_rebuild_qtensor") != std::string::npos) {
    refuse("{} holds a sparse or quantised tensor. Save dense ones", pickle.name);
  }
  size_t position = 0;
  const auto read = [&](char* data, size_t n_bytes) {
    const size_t n = text.copy(data, n_bytes, position);
    position += n;
    return n;
  };
  const auto name_record = [&](const std::string& name) {
    return at::DataPtr(&records.emplace_back(name), at::kCPU);
  };
  std::map<std::string, at::Tensor> tensors;
  try {
    name_tensors(
        torch::jit::Unpickler(read, nullptr, nullptr, name_record, at::kCPU).parse_ivalue(), "", 0,
        tensors);
  } catch (const std::exception&) {
    refuse(
        "{} is damaged, or holds more than tensors in plain dicts, lists and tuples. Objects are "
        "not unpickled",
        pickle.name);
  }
  return tensors;
}

}  // namespace

std::unique_ptr<Source> open_torch_save(const FilePtr& file, const Location& location,
                                        const ReadRequest& request) {
  const auto archive = ZipArchive::open(*file);
  if (!archive) return nullptr;
  const auto pickle = std::ranges::find_if(
      archive->names(), [](const auto& name) { return name.ends_with("/data.pkl"); });
  if (pickle == archive->names().end()) {
    refuse("{} is an archive without arrays. Save a spreadsheet as CSV, and unpack images",
           location.path.string());
  }
  std::deque<std::string> records;
  const auto tensors = read_outline(ZipArchive::entry(archive, *pickle), records);
  const std::string key = choose_key(
      collect(tensors, [](const auto& entry) { return entry.first; }), location, request);
  const at::Tensor& tensor = tensors.at(key);
  const auto record = std::ranges::find_if(records, [&](const std::string& name) {
    return tensor.has_storage() && tensor.storage().data() == &name;
  });
  if (record == records.end() || tensor.is_complex() || tensor.is_neg()) {
    refuse("{} holds a complex or empty tensor", location.path.string());
  }
  const std::string folder = pickle->substr(0, pickle->rfind('/'));
  return open_raw_array(file, key, ZipArchive::entry(archive, folder + "/data/" + *record),
                        {tensor.storage_offset() * tensor.element_size(), tensor.sizes().vec(),
                         tensor.scalar_type(), tensor.strides().vec()});
}

}  // namespace dropcast

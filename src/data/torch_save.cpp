// Tensors, and dicts, lists and tuples of them, as `torch.save` writes them.

#include <map>

#include "data/pickle.h"
#include "data/zip_archive.h"
#include "support/errors.h"

namespace dropcast {
namespace {

using Pickled = Pickle::Value;

const std::string& callee_of(const Pickled& call) { return call.items.at(0)->text; }
const std::vector<Pickled*>& arguments_of(const Pickled& call) { return call.items.at(1)->items; }

/// The tensors and the other objects in a pickle, by their paths.
class SavedObjects {
 public:
  explicit SavedObjects(const Pickled& root) { visit(root, "", 0); }

  std::map<std::string, const Pickled*> by_path;

 private:
  void visit(const Pickled& value, const std::string& path, int depth) {
    constexpr int kMostDepth = 8;
    constexpr size_t kLongestKey = 1000;
    // A small pickle can hold one list many times over.
    if (--n_visits_left_ < 0) throw std::out_of_range("too many values");
    const auto descend = [&](const std::string& key, const Pickled& item) {
      if (depth < kMostDepth) visit(item, path.empty() ? key : path + "." + key, depth + 1);
    };
    const std::string& callee = value.kind == Pickled::kCall ? callee_of(value) : "";
    if (value.kind == Pickled::kSequence) {
      for (size_t i = 0; i < value.items.size(); ++i) {
        if (value.items[i]->kind >= Pickled::kSequence) descend(std::to_string(i), *value.items[i]);
      }
      n_visits_left_ -= std::ssize(value.items) / 16;
    } else if (value.kind == Pickled::kMapping || callee == "collections.OrderedDict" ||
               callee == "collections.defaultdict") {
      for (size_t i = 0; i + 1 < value.entries.size(); i += 2) {
        const Pickled& key = *value.entries[i];
        descend(
            key.kind == Pickled::kText
                ? key.text.substr(0, kLongestKey)
                : std::to_string(key.kind == Pickled::kInteger ? key.number : std::ssize(by_path)),
            *value.entries[i + 1]);
      }
    } else if (value.kind == Pickled::kCall && callee != "torch.Size" && callee != "torch.device") {
      by_path[path] = &value;
    }
  }

  int64_t n_visits_left_ = 2'000'000;
};

at::ScalarType dtype_named(const std::string& global) {
  for (const at::ScalarType dtype :
       {at::kFloat, at::kDouble, at::kHalf, at::kBFloat16, at::kLong, at::kInt, at::kShort,
        at::kChar, at::kByte, at::kBool, at::kUInt16, at::kUInt32, at::kUInt64}) {
    if (global == fmt::format("torch.{}Storage", c10::toString(dtype)) ||
        global == "torch." + dtype_text(dtype))
      return dtype;
  }
  return at::ScalarType::Undefined;
}

int64_t integer_of(const Pickled* value) {
  if (value->kind != Pickled::kInteger) throw std::out_of_range("no integer");
  return value->number;
}

struct SavedTensor {
  std::string record;
  ArrayLayout layout;
};

/// Nothing unless the call rebuilds a dense tensor of real numbers, as they are stored.
std::optional<SavedTensor> read_tensor(const Pickled& call) {
  std::string callee = callee_of(call);
  std::vector<Pickled*> args = arguments_of(call);
  if (callee.starts_with("torch._utils._rebuild_parameter")) {
    callee = callee_of(*args.at(0));
    args = arguments_of(*args[0]);
  } else if (callee == "torch._tensor._rebuild_from_type_v2") {
    callee = args.at(0)->text;
    args = std::vector(args.at(2)->items);
  }
  const bool has_dtype = callee == "torch._utils._rebuild_tensor_v3";
  if (!has_dtype && callee != "torch._utils._rebuild_tensor_v2") return std::nullopt;
  // The storage's id is ("storage", its type, its record, ...).
  const std::vector<Pickled*>& storage = args.at(0)->items.at(0)->items;
  const at::ScalarType dtype = dtype_named((has_dtype ? args.at(6) : storage.at(1))->text);
  // After the dtype come flags, such as that it is to be negated.
  const bool has_flags = args.size() > (has_dtype ? 7 : 6) && !args.back()->entries.empty();
  if (dtype == at::ScalarType::Undefined || has_flags) return std::nullopt;
  const int64_t offset = integer_of(args.at(1));
  ArrayLayout layout{0, collect(args.at(2)->items, integer_of), dtype,
                     collect(args.at(3)->items, integer_of)};
  if (offset < 0 || offset > INT64_MAX / 8 || layout.strides.size() != layout.shape.size())
    throw std::out_of_range("no layout");
  layout.offset = offset * static_cast<int64_t>(c10::elementSize(dtype));
  return SavedTensor{storage.at(2)->text, layout};
}

std::pair<std::string, SavedTensor> choose_tensor(const Bytes& bytes, const Location& location,
                                                  const ReadRequest& request) {
  try {
    const Pickle pickle(bytes.text_at(0, bytes.size));
    const SavedObjects objects(pickle.root());
    const std::string key = choose_key(
        collect(objects.by_path, [](const auto& entry) { return entry.first; }), location, request);
    if (const auto tensor = read_tensor(*objects.by_path.at(key))) return {key, *tensor};
    refuse(
        "{} holds {}an object, or a sparse, quantised, negated or complex tensor. Save dense "
        "tensors in dicts, lists and tuples: objects are not unpickled",
        location.path.string(), key.empty() ? "" : "as " + key + " ");
  } catch (const std::out_of_range&) {
    refuse("{} is damaged, or holds over a million tensors, lists and dicts",
           location.path.string());
  }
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
  auto [key, tensor] = choose_tensor(ZipArchive::entry(archive, *pickle), location, request);
  const std::string folder = pickle->substr(0, pickle->rfind('/'));
  if (const std::string order = folder + "/byteorder";
      std::ranges::count(archive->names(), order) > 0)
    tensor.layout.is_big_endian = ZipArchive::entry(archive, order).text_at(0, 3) == "big";
  return open_raw_array(file, key, ZipArchive::entry(archive, folder + "/data/" + tensor.record),
                        tensor.layout);
}

}  // namespace dropcast

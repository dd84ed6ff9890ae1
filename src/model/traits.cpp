#include "model/traits.h"

#include <algorithm>
#include <sstream>
#include <unordered_map>

namespace dropcast {
namespace {

/// Pointwise ops are listed where some LibTorch lacks their tag.
constexpr std::array<std::pair<Family, const char*>, 8> kFamilies{{
    {Family::kPointwise,
     "to full_like contiguous where masked_fill relu relu6 gelu silu mish elu selu celu leaky_relu "
     "hardtanh hardswish hardsigmoid hardshrink softshrink softplus threshold log_sigmoid "
     "rrelu square pow floor_divide true_divide divide multiply subtract rsub "
     "negative absolute clip clamp __and__ __or__ __xor__ isinf isfinite isneginf isposinf isclose "
     "special_expit special_logit special_erf special_erfc special_entr special_ndtr special_ndtri "
     "nan_to_num _prelu_kernel polar complex real imag dropcast::site "
     "dropcast::counts dropcast::integers"},
    {Family::kReshape,
     "reshape reshape_as view_copy flatten unflatten ravel squeeze unsqueeze atleast_1d"},
    {Family::kPermute, "permute transpose t movedim moveaxis swapaxes swapdims mT numpy_T"},
    {Family::kSlice,
     "slice narrow select split split_with_sizes unsafe_split unsafe_split_with_sizes chunk "
     "unsafe_chunk tensor_split unbind"},
    {Family::kAlongAxes,
     "cat slice_scatter softmax log_softmax _safe_softmax cumsum cumprod cummax cummin "
     "logcumsumexp sort argsort topk kthvalue median mode flip roll glu diff sum nansum mean "
     "nanmean prod amax amin aminmax max min argmax argmin var std var_mean std_mean logsumexp "
     "norm linalg_norm linalg_vector_norm frobenius_norm any all count_nonzero gather "
     "take_along_dim scatter scatter_add scatter_reduce cosine_similarity fft_fft fft_ifft "
     "fft_rfft "
     "fft_irfft fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn"},
    {Family::kProduct, "linear matmul convolution einsum"},
    {Family::kNorm, "batch_norm instance_norm group_norm layer_norm rms_norm"},
    {Family::kRecurrent, "lstm gru rnn_tanh rnn_relu dropcast::recur"},
}};

std::unordered_map<std::string, Family> families_by_name() {
  std::unordered_map<std::string, Family> families;
  for (const auto& [family, names] : kFamilies) {
    std::istringstream words(names);
    for (std::string name; words >> name;) families[name] = family;
  }
  return families;
}

}  // namespace

Family family_of(const Node& node) {
  static const auto families = families_by_name();
  const std::string& name = node.op->name;
  if (node.is("where") && node.args.size() == 1) return Family::kOther;
  if (node.is_any({"max", "min"}) && node.find_arg("other")) return Family::kPointwise;
  if (const auto found = families.find(name); found != families.end()) return found->second;
  if (node.op->has_tag(at::Tag::pointwise)) return Family::kPointwise;
  for (const char* start : {"max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool",
                            "_adaptive_avg_pool", "upsample_", "_upsample_"}) {
    if (name.starts_with(start)) return Family::kResample;
  }
  return Family::kOther;
}

bool is_view(const Node& node) {
  if (!node.op->handle) return node.is_any({"dropcast::to_rows", "dropcast::from_rows"});
  const auto& results = node.op->handle->schema().returns();
  return !results.empty() && results[0].alias_info() != nullptr && !node.is("to");
}

std::vector<ValueId> shaping_inputs(const Graph& graph, const Node& node) {
  std::vector<ValueId> values = node.inputs();
  if (node.is_any({"argwhere", "nonzero_numpy", "unique"}) ||
      (node.is("where") && node.args.size() == 1))
    return values;
  for (const char* name : {"repeats", "lengths", "mask"}) {
    const bool shapes =
        node.is_any({"repeat_interleave", "_pack_padded_sequence", "masked_select"}) &&
        node.find_arg(name);
    if (shapes)
      return node.arg(name).is_value() ? std::vector{node.arg(name).value} : std::vector<ValueId>();
  }
  if (!node.op->has_tag(at::Tag::dynamic_output_shape) ||
      (node.is("one_hot") && node.number_arg("num_classes") != -1))
    return {};
  if (!node.is("index")) return values;
  values.erase(values.begin());
  std::erase_if(values, [&](ValueId index) { return !is_flags(graph.types[index]); });
  return values;
}

std::vector<ValueId> content_inputs(const Node& node) {
  const std::string& name = node.op->name;
  if (name.ends_with("_like") || name.starts_with("new_") || name.starts_with("sym_") ||
      (node.site && !node.site->is_dropout())) {
    return {};
  }
  std::vector<ValueId> values = node.inputs();
  if (node.is_any({"type_as", "expand_as", "reshape_as"})) values.pop_back();
  if (node.is("copy")) values.erase(values.begin());
  return values;
}

}  // namespace dropcast

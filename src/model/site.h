#pragma once

#include <array>
#include <optional>
#include <string>

#include "model/layout.h"

namespace dropcast {

enum class SiteKind : uint8_t {
  kElement,
  kChannel,
  kAlpha,
  kChannelAlpha,
  kAttention,
  kRecurrent,
  kByHand,
  kUniform,
  kNormal,
};

/// What, beside the tile, decides a site's draws.
struct Stream {
  uint32_t site = 0;
  /// None for a value without rows, such as a weight. A tile then has one sample.
  std::optional<Layout> layout;
  bool is_same_for_all_rows = false;
  uint64_t first_id = 0;  ///< For a part of the site's value: the id of that part's first element.
};

/// A place where the model draws.
struct Site {
  std::string name;
  SiteKind kind = SiteKind::kElement;
  double rate = 0;
  Stream stream;
  /// Attention saved in eval mode: the rate of 0 need not be the one used in training.
  bool has_lost_rate = false;
  /// Saved while off, so it is not known which of the nodes after it read its input instead.
  bool is_tangled = false;
  bool is_augmentation = false;
  std::string module_type;  ///< The class of the module that draws, if that is not the model's.
  std::string true_kind;    ///< For users, where `kind` says only how it is drawn.

  /// Whether this is some kind of dropout, which has a rate and can be turned off.
  bool is_dropout() const { return kind != SiteKind::kUniform && kind != SiteKind::kNormal; }
  bool is_on() const { return !is_dropout() || rate > 0; }
  bool masks_channels() const {
    return kind == SiteKind::kChannel || kind == SiteKind::kChannelAlpha;
  }
  /// Whether each element is either zeroed or scaled, on its own.
  bool masks_elements() const {
    return is_dropout() && !masks_channels() && kind != SiteKind::kAlpha;
  }
  std::string kind_text() const {
    static constexpr std::array kTexts = {"element",       "channel",   "alpha",
                                          "channel alpha", "attention", "recurrent",
                                          "by hand",       "uniform",   "normal"};
    if (!true_kind.empty()) return true_kind;
    return kTexts.at(static_cast<size_t>(kind));
  }
};

}  // namespace dropcast

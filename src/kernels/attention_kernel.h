#pragma once

#include "gpu/format.h"

namespace dropcast {

/// Attention takes queries and keys in tiles of this many, and a tile's bits are one word.
constexpr int kAttentionTile = 64;
constexpr int64_t kWidestHead = 128;

/// An operand of [items, heads, lines, columns], with dense columns. Strides are in elements.
struct HeadLines {
  void* data = nullptr;
  int64_t item_stride = 0;
  int64_t head_stride = 0;
  int64_t line_stride = 0;
  int n_sharing_item = 1;  ///< This many neighbours have the same item, ...
  int n_sharing_head = 1;  ///< ... and the same head.
};

struct AttentionWork {
  /// Of these four. Their lines are aligned vectors. Float32 is multiplied as split bfloat16.
  Format format = Format::kHalf;
  HeadLines queries, keys, values, output;
  /// These may be null. The first two are uint64 with a bit for each key, and the last is float32.
  HeadLines keeps, visible, bias;
  int64_t n_items = 0;
  int n_heads = 1;
  int n_queries = 0;
  int n_keys = 0;
  int key_width = 0;
  int value_width = 0;
  int last_key = 0;  ///< That the first query sees. Each later query sees one more.
  float scale = 1;
  float keep_scale = 1;
  float hidden_score = 0;  ///< Of a key that is not `visible`.
  float blind_result = 0;  ///< For a query whose scores are all minus infinity.
  /// If not null, it is set to 1 by a query, key or value of 16 bits that is not finite.
  int32_t* overflow = nullptr;
};

/// These queue one kernel on the current stream. The first needs compute capability 8.0.
void attention_on_gpu(const AttentionWork& work);
/// From flags [lines, columns] to bits [lines, `n_line_bytes`].
void pack_flags_on_gpu(const bool* flags, int64_t n_lines, int64_t n_columns, bool inverts,
                       int64_t n_line_bytes, void* bits);

}  // namespace dropcast

// The features of a softmax on the CPU, with a unit in each lane of a vector.

#pragma once

#include <array>

#include "sampler/softmax_moments.h"
#include "support/range.h"

namespace dropcast {

/// With more, ATen's vectors along the classes are full.
constexpr int64_t kMostVectorClasses = 128;

/// `logits` are [items, units, classes] with those strides, and `features` a contiguous
/// [items, features]. `units` are numbered through all items.
void softmax_vector(const ClassLayout& layout, const float* logits,
                    const std::array<int64_t, 3>& strides, Range units, float* features);

}  // namespace dropcast

#pragma once

namespace dropcast {

/// Makes LibTorch's CPU tensors reuse freed memory well. Call it before any tensor exists.
void use_compact_allocator();

}  // namespace dropcast

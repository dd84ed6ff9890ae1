#pragma once

#include "data/raw_array.h"

namespace dropcast {

bool is_npy(const Bytes& bytes);

/// Takes boolean, integer and floating arrays of either byte order, in C or Fortran order.
ArrayLayout read_npy_header(const Bytes& bytes);

/// What comes before the numbers in a .npy file of a C-ordered array.
std::string npy_header(at::IntArrayRef shape, at::ScalarType dtype, int64_t least_bytes = 0);

}  // namespace dropcast

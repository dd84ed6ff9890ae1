#pragma once

#include "data/source.h"
#include "support/file.h"

namespace dropcast {

bool is_npy(const File& file);

/// Takes boolean, integer and floating arrays of either byte order, in C or Fortran order.
std::unique_ptr<Source> open_npy(File file);

/// What comes before the numbers in a .npy file of a C-ordered array.
std::string npy_header(at::IntArrayRef shape, at::ScalarType dtype);

}  // namespace dropcast

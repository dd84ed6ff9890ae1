#pragma once

// The headers that nearly every source needs and that take longest to parse.

#include <ATen/ATen.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <filesystem>
#include <future>
#include <nlohmann/json.hpp>

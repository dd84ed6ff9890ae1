#pragma once

#include "tasks/classes.h"

namespace dropcast {

/// Fits a temperature on the calibration set, and stores `calibrated_mean` for the main set.
double scale_temperature(const Classes& classes, const SetArrays& main);

/// Fits split conformal sets on the calibration set, and stores `conformal_sets` for the main set.
/// Returns their threshold and mean size, and with labels their coverage.
Json make_conformal_sets(const Classes& classes, const SetArrays& main, double coverage);

}  // namespace dropcast

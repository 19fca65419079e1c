#pragma once

#include <nanobind/nanobind.h>

namespace nibble {

void bind_rounding(nanobind::module_& module);

}  // namespace nibble
